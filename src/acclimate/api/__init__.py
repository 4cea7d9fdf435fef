"""The public layer: it joins the jobs to models, images and folders. The command line calls only this."""
