extends: typescript
routing:
  install: use
  route: [get, post, put, patch, delete, head, options, route, ws]
  mount: [group, register]
  combine: [every, some]
  exempt: except
  input: request
rules:
  secure-headers:
    keep: secureHeaders
    middleware: true
    forbid: {call: &app [App, createApp], option: secureHeaders, value: false}
    options: {contentSecurityPolicy: &enabled "(?!false$).*", hsts: *enabled, frameOptions: *enabled, noSniff: *enabled}
  request-id:
    keep: requestId
    middleware: true
  rate-limit:
    keep: rateLimit
    middleware: true
    limit: {call: rateLimit, option: max, per: windowMs, skip: skip, key: keyGenerator}
  body-limit:
    limit: {call: *app, option: bodyLimitBytes, default: 1048576}
  request-timeout:
    limit: {call: *app, option: requestTimeoutMs, default: 30000, zero_disables: true}
  production-mode:
    forbid: {call: *app, option: production, value: false, unless: true}
  environment:  # takes precedence over `production`
    forbid: {call: *app, option: env, value: [development, test], unless: production}
  response-validation:
    forbid: {option: validateResponses, value: false}
  secure-defaults:
    forbid:
      - {call: *app, option: secureDefaults, value: false}
      - {call: *app, option: preset, value: internal-service}
