"""System-2 safety alignment: prompts, judges and distillation."""
