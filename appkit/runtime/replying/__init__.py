"""Gets an agent's next reply: what its model is sent, and what is kept of the answer."""
