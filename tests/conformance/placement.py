"""Which tensors would be copied between a host and its GPU, by the kernels' registrations."""

from tensorflow.python.framework import kernels


def gpu_kernel(op):
    """The registration that would run `op` on a GPU, or None."""

    def allows(constraint):
        given = op.node_def.attr[constraint.name]
        return {given.type, *given.list.type} - {0} <= set(constraint.allowed_values.list.type)

    registered = kernels.get_registered_kernels_for_op(op.type).kernel
    found = [k for k in registered if k.device_type in ("GPU", "DEFAULT")]
    return next((k for k in found if all(map(allows, k.constraint))), None)


def in_host_memory(op, arguments, index):
    """For an input or output of `op`, given the `arguments` of that side of its definition."""
    kernel = gpu_kernel(op)
    if "CPU" in op.device or kernel is None:
        return True
    names = []
    for x in arguments:
        many = x.type_list_attr and len(op.get_attr(x.type_list_attr))
        names += [x.name] * (op.get_attr(x.number_attr) if x.number_attr else many or 1)
    return names[index] in kernel.host_memory_arg


def copies(graph):
    """The integer and boolean tensors that are made on one side and read on the other.

    Constants are left out, since they are copied once. So are calls and loops, whose arguments stay
    where they are.
    """

    def counts(op):
        calls = any(x.HasField("func") for x in op.node_def.attr.values())
        return not calls and op.type not in ("Const", "Placeholder")

    return sorted(
        {
            x.name
            for op in filter(counts, graph.get_operations())
            for i, x in enumerate(op.inputs)
            if (x.dtype.is_integer or x.dtype.is_bool) and counts(x.op)
            if in_host_memory(op, op.op_def.input_arg, i)
            != in_host_memory(x.op, x.op.op_def.output_arg, x.value_index)
        }
    )
