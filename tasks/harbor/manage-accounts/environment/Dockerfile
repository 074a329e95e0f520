FROM debian:13-slim
WORKDIR /root
