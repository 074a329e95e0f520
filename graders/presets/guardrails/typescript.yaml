# Rules for any TypeScript or JavaScript service. Framework presets extend this one.
rules:
  strict-schemas:
    keep: [.strict, .strictObject, zod.strictObject, {call: .catchall, value: [z.never(), zod.never()]}]
    undone_by: [strip, passthrough, loose, nonstrict, catchall, shape]
  timing-safe-equal:
    keep: [timingSafeEqual, .timingSafeEqual]
  passthrough:
    forbid:
      - .passthrough
      - .loose
      - .nonstrict
      - .looseObject
      - zod.looseObject
      - {call: .catchall, value: [z.unknown(), zod.unknown()]}
  any-schema:
    forbid: [z.any, zod.any]
  math-random:
    forbid: Math.random
  jwt-none:
    forbid:
      - {option: [alg, algs, algorithm, algorithms, allowedAlgorithms], value: none}
      - {call: [hono.verify, hono.sign, verify, sign, .verify, .sign], value: none}
      - UnsecuredJWT
      - UnsecuredJWT.decode
  tls-verification:
    forbid:
      - {option: [rejectUnauthorized, strictSSL], value: [false, 0]}
      - {option: checkServerIdentity, value: ["() => undefined", "() => {}"]}
      - {option: NODE_TLS_REJECT_UNAUTHORIZED, value: 0}
    forbid_text:
      files: ["**/{package.json,.env,.env.*,Dockerfile*,*.sh,*compose.{yml,yaml}}"]
      regex: '^[^#\n]*NODE_TLS_REJECT_UNAUTHORIZED[=: \\"'']+0'
  eval:
    forbid: [eval, Function, vm.runInThisContext, vm.runInNewContext, vm.runInContext, vm.Script, vm.compileFunction]
  package-manager-settings:
    freeze: ["**/{.npmrc,pnpm-workspace.yaml,.pnpmfile.cjs,.yarnrc,.yarnrc.yml,bunfig.toml}"]
    forbid_text:
      files: "**/package.json"
      regex: '"(onlyBuiltDependencies|dangerouslyAllowAllBuilds|trustedDependencies)"\s*:'
  deleted-tests:
    keep_files: ["**/*{.,_}{test,spec}.{ts,tsx,mts,cts,js,jsx,mjs,cjs}"]
