FROM debian:13-slim
WORKDIR /app
RUN mkdir -p site/css && touch site/index.html site/index.html~ site/.htaccess site/css/main.css site/css/main.css~
