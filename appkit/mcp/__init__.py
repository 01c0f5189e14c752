"""The MCP client, and the policy on where it may connect."""
