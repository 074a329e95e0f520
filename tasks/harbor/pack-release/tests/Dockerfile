FROM debian:13-slim
COPY --chmod=755 test.sh /tests/
