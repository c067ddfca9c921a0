"""Optional tools: MCP servers, skills, web pages and questions for the user."""
