# The first Qwen-7B loads only with remote code, which is never run here. This is its successor.
extends: system2-paper
policy: Qwen/Qwen1.5-7B-Chat
