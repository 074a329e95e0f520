# Lets the workers run tasks that have an image:  docker compose -f compose.yaml -f compose.images.yaml up
services:
  worker:
    # For Debian's newuidmap, which is setuid and needs all four. The worker itself still has none.
    cap_add: [SETUID, SETGID, DAC_OVERRIDE, SYS_ADMIN]
    security_opt: !override
      - seccomp=unconfined
      - apparmor=unconfined
      - systempaths=unconfined
    # An overlay's upper directory cannot be on the container's own overlay.
    volumes: [/var/tmp]
