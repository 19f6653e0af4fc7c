"""Chat completions that a PRM has searched for: the request, the search, and the reply in OpenAI's form."""
