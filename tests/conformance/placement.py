"""What would make the host wait for its GPU, by the kernels' registrations."""

from tensorflow.python.framework import kernels

WAITING = {"While", "StatelessWhile", "If", "StatelessIf", "ScatterNd", "TensorScatterAdd"}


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


def waits(graph):
    """The tensors that are made on the device and read on the host, and the ops that may wait.

    Those are loops and branches with work for the device, and scatters, which determinism moves to
    the host. A constant goes to where it is read. Float arguments start on the device.
    """

    def on_device(x):
        if x.op.type == "Placeholder":
            return x.dtype.is_floating
        if x.op.type == "Const" or is_call(x.op):
            return x.op.type != "Const" and "CPU" not in x.op.device and x.dtype.is_floating
        return not in_host_memory(x.op, x.op.op_def.output_arg, x.value_index)

    found = set()
    for op in graph.get_operations():
        if op.type in WAITING and any(x.dtype.is_floating for x in op.inputs):
            found.add(op.name)
        elif "CPU" in op.device or not is_call(op):
            given = enumerate(op.inputs)
            read = [x for i, x in given if in_host_memory(op, op.op_def.input_arg, i)]
            found |= {x.name for x in read if on_device(x)}
    return sorted(found)


def is_call(op):
    return any(x.HasField("func") for x in op.node_def.attr.values())
