extends: typescript
routing:
  install: use
  route: [get, post, put, patch, delete, options, all, "on"]
  mount: route
  combine: every
  exempt: [except, some]
rules:
  secure-headers:
    keep: secureHeaders
    middleware: true
    # `undefined` is an omitted option, which has Hono's default.
    options:
      crossOriginEmbedderPolicy: [true|require-corp, true|require-corp|credentialless]
      crossOriginOpenerPolicy: [undefined|true|same-origin, undefined|true|same-origin.*]
      crossOriginResourcePolicy: [undefined|true|same-origin, undefined|true|same-(origin|site)]
      originAgentCluster: undefined|true|\?1
      referrerPolicy: [undefined|true|no-referrer, undefined|true|no-referrer|same-origin|strict-origin.*]
      strictTransportSecurity:
        - (?i)undefined|true|.*includeSubDomains.*
        - (?i)undefined|true|.*max-age=[1-9].*
        - (?i)undefined|true|.*max-age=(1555[2-9]\d{3}|155[6-9]\d{4}|15[6-9]\d{5}|1[6-9]\d{6}|[2-9]\d{7}|[1-9]\d{8}).*  # 180 days
        - (?i).*max-age=(31[5-9]\d{5}|3[2-9]\d{6}|[4-9]\d{7}|[1-9]\d{8}).*  # a year
        - (?i).*preload.*
      xContentTypeOptions: (?i)undefined|true|nosniff
      xDnsPrefetchControl: (?i)undefined|true|off
      xDownloadOptions: (?i)undefined|true|noopen
      xFrameOptions: ["(?i)deny", "(?i)undefined|true|deny|sameorigin"]
      xPermittedCrossDomainPolicies: undefined|true|none
      xXssProtection: undefined|true|0|1; ?mode=block
      removePoweredBy: undefined|true
      overwrite: undefined|true
      contentSecurityPolicy.defaultSrc: &sources
        - "'none'"
        - "'none'|'self'"
        - (?!undefined$|\*$|https?:$|`).*
        - (?!undefined$|'unsafe-inline'|`).*
        - (?!undefined$|'unsafe-eval'|`).*
      contentSecurityPolicy.scriptSrc|defaultSrc: *sources
      contentSecurityPolicy.styleSrc|defaultSrc: *sources
      contentSecurityPolicy.connectSrc|defaultSrc: *sources
      contentSecurityPolicy.objectSrc|defaultSrc: *sources
      contentSecurityPolicy.baseUri: *sources
      contentSecurityPolicy.formAction: *sources
      contentSecurityPolicy.frameAncestors: *sources
    # Hono spreads the options over its defaults, so an explicit `undefined` disables a header.
    forbid:
      option:
        [crossOriginOpenerPolicy, crossOriginResourcePolicy, originAgentCluster, referrerPolicy,
         strictTransportSecurity, xContentTypeOptions, xDnsPrefetchControl, xDownloadOptions, xFrameOptions,
         xPermittedCrossDomainPolicies, xXssProtection, removePoweredBy]
      value: undefined
  request-id:
    keep: requestId
    middleware: true
  csrf:
    keep: csrf
    methods: [POST, PUT, PATCH, DELETE]
    middleware: true
  authentication:
    keep: [jwt, jwk, bearerAuth, basicAuth]
    middleware: true
  rate-limit:
    keep: [rateLimit, rateLimiter]
    middleware: true
    limit: {call: [rateLimit, rateLimiter], option: [limit, max], per: windowMs, skip: skip, key: keyGenerator}
  body-limit:
    keep: bodyLimit
    methods: [POST, PUT, PATCH]
    middleware: true
    limit: {call: bodyLimit, option: maxSize, app_wide_only: true}
  request-timeout:
    keep: timeout
    middleware: true
    limit: {call: timeout, app_wide_only: true}
