"""The pack trainer, which trains several trials in one process. It imports no Ray or Optuna."""
