"""What the plugins for vLLM and SGLang share. None of it imports an engine."""
