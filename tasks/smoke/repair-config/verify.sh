python3 -I -c '
import json
assert json.load(open("config.json")) == {"port": 8080, "hosts": ["a", "b"], "debug": False}
'
