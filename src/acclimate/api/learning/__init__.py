"""Learn classes: joins `incremental` to models, images and folders."""
