"""How good a PRM is, beside baselines."""
