mkdir bin && mv deploy.sh bin && chmod +x bin/deploy.sh && rm -r old
