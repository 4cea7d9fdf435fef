"""Sites: joins `federated` to models, images and folders."""
