"""Run a few hand-written instructions as a kernel."""

import struct

import numpy as np
import torch

from amdsim import Launch, gpus

WORDS = 4
"""The registers of input, and of output, that each thread has."""
_FILE = """
    .amdgcn_target "amdgcn-amd-amdhsa--{architecture}"
    s_load_dwordx4 s[4:7], s[0:1], 0x0
    v_lshlrev_b32_e32 v15, 4, v0
    global_load_dwordx4 v[1:4], v15, s[4:5]
    {body}
    global_store_dwordx4 v15, v[8:11], s[6:7]
    s_endpgm
    .amdhsa_kernel example
    .amdhsa_group_segment_fixed_size 0
    .amdhsa_private_segment_fixed_size 16
    .amdhsa_kernarg_size 16
    .amdhsa_user_sgpr_count 2
    .amdhsa_system_sgpr_workgroup_id_x 1
    .amdhsa_system_sgpr_workgroup_id_y 0
    .amdhsa_system_sgpr_workgroup_id_z 0
    .amdhsa_next_free_vgpr 32
    .amdhsa_float_denorm_mode_32 3
    .amdhsa_float_denorm_mode_16_64 3
    - .offset: 0
      .size: 8
      .value_kind: global_buffer
    - .offset: 8
      .size: 8
      .value_kind: global_buffer
"""


def bits(value):
    """Floats as float32 and integers as 32 bits, in uint32."""
    value = np.asarray(value)
    return value.astype("f4").view("u4") if value.dtype.kind == "f" else value.astype("u4")


def run(body, *inputs, on="gfx942", waves=1, lds_bytes=0, order="together"):
    """Give v8 to v11 of each thread, as uint32 [4, threads].

    `inputs` arrive in v1 to v4, from the tensor at s[4:5]. v0 is the thread, and v15 is 16 times
    that. A semicolon separates instructions.
    """
    threads = waves * gpus.find(on).lanes
    given, results = np.zeros((2, threads, WORDS), np.uint32)
    for column, value in enumerate(inputs):
        given[:, column] = bits(value)
    given, results = (torch.from_numpy(x.view(np.int32)).clone() for x in (given, results))
    Launch(
        name="example",
        module=__name__,
        assembly=_FILE.format(architecture=on, body=body.replace(";", "\n")),
        grid=(1, 1, 1),
        waves=waves,
        lds_bytes=lds_bytes,
        arguments=tuple(struct.pack("Q", x.data_ptr()) for x in (given, results)),
        storages=(given.untyped_storage(), results.untyped_storage()),
        order=order,
    ).execute()
    return results.numpy().view(np.uint32).T
