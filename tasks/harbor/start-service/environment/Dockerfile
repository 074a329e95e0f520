FROM debian:13-slim
RUN useradd --system status \
    && mkdir -m 700 /srv/status \
    && echo 'all systems operational' >/srv/status/message \
    && printf 'port=80\nfile=/srv/status/mesage\n' >/etc/statusd.conf
COPY --chmod=755 statusd /usr/local/bin/
WORKDIR /root
