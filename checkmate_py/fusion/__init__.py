"""Give a step's groups their Inductor kernels, and keep whatever measures as the quicker.

A group is kept if its kernel is quicker than its operators one by one, and channels go last if the
convolutions together are at most a tenth slower for it. With estimated costs both always hold. A
group under 0.05% of the step is not compiled. At a size that a kernel does not cover, its operators
run one by one.

Child processes compile, and the parent calls Inductor's generated module directly, with none of
`torch.compile`'s wrappers.
"""
