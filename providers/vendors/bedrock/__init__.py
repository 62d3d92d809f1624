"""Amazon Bedrock behind OpenAI's API: Converse for chat, and Titan and Cohere for embeddings."""
