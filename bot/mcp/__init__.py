"""The MCP interface. The SDK is imported lazily, when it is first needed."""
