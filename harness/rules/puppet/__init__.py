"""Rules for exchanges with a puppet, where what the model saw and wrote is known."""
