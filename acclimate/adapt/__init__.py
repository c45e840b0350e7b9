"""Frames to norm states.

`losses`, `steps`, `objective`, `statistics`, `memory`, `learner`, `hardware` and `worker` run in
the sidecar. The rest runs in the serving process, without torch.
"""
