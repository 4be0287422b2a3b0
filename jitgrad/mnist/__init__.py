"""The `jitgrad mnist` command: `idx` reads the digits and `training` fits a model to them."""
