"""What a file in `predictor/models` is written with: its config, its weights' names, and the recorder."""
