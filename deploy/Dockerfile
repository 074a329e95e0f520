# The worker image. From the checkout's root:  docker build -f deploy/Dockerfile -t evalfleet .
# It has no agent CLI: add yours, and your tasks' toolchains, in an image built FROM this one.
FROM debian:trixie-slim AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap ca-certificates git python3 python3-venv \
        buildah libseccomp2 uidmap \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build
# Or any other pip requirement, such as a wheel's URL or git+https://HOST/evalfleet.git@TAG.
ARG SOURCE=/src
COPY . /src
RUN /src/deploy/install_python.sh /usr/local/lib/evalfleet-python
RUN /usr/local/lib/evalfleet-python/bin/python3.15 -m venv /opt/evalfleet \
    && /opt/evalfleet/bin/pip install --no-cache-dir "$SOURCE"

FROM base
COPY --from=build /usr/local/lib/evalfleet-python /usr/local/lib/evalfleet-python
COPY --from=build /opt/evalfleet /opt/evalfleet
# The users of a task's image are mapped to the subordinate ids.
RUN useradd --uid 10001 --create-home evalfleet && echo evalfleet:100000:65536 | tee /etc/subuid >/etc/subgid
USER 10001
WORKDIR /home/evalfleet
# Without bubblewrap a worker exits with an error.
ENV EVALFLEET_SANDBOX=bubblewrap LANG=C.UTF-8
# Kept off PATH, since directories on PATH are visible in sandboxes.
ENTRYPOINT ["/opt/evalfleet/bin/evalfleet"]
CMD ["worker"]
