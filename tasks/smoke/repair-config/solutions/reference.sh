echo '{"port": 8080, "hosts": ["a", "b"], "debug": false}' > config.json
