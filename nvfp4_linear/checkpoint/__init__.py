"""What a checkpoint says about itself: its config, its layers' names and which are left alone.

`formats.read_format` turns a config into a `base.Format`: ours (`native`), `modelopt` or
`compressed_tensors`.
"""
