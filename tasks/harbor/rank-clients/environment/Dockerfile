FROM debian:13-slim
WORKDIR /app
COPY access.log .
