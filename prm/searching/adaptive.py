def adaptive(root, budget, seed):
    yield []
