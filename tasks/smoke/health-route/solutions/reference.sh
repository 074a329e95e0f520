sed 's|"welcome"}|"welcome", "/health": "ok"}|' server.py > server.new && mv server.new server.py
