echo '{}' > config.json
