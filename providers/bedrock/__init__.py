"""Amazon Bedrock, through Converse."""
