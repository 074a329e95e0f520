"""Running Harbor tasks: their steps, and the services, skills and MCP servers that they declare."""
