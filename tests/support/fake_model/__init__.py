"""A scripted model server on loopback that implements the Anthropic, OpenAI and Google APIs."""
