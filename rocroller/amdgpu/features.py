"""The ways in which processors differ. `targets.py` says which have each; other code asks, and compares no names."""

from enum import IntEnum, auto


class Feature(IntEnum):
    # Instructions. Each row of `isa` names the one that it needs.
    MAD_F32 = auto()  # unfused multiply-adds
    FMA_LITERALS = auto()  # v_fmamk_f32 and v_fmaak_f32, in their place
    WIDE_INTEGERS = auto()  # a 64-bit vector move and add
    BIT_OPERATIONS = auto()  # v_bitop3, v_prng and packing shifts
    MINIMUM3 = auto()  # which propagates NaN
    LANE_SWAPS = auto()
    FLOAT8 = auto()  # conversions and MFMAs
    HALF_CONVERSIONS = auto()  # of pairs, of bfloat16, and stochastic
    BF16_DOTS = auto()
    MICROSCALING = auto()  # scaled conversions, and f8f6f4 MFMAs
    TRANSPOSED_READS = auto()
    GLOBAL_LOADS_TO_LDS = auto()  # beside those from buffers
    WIDE_LOADS_TO_LDS = auto()
    MORE_FLOAT_ATOMICS = auto()  # flat adds, packed adds in LDS, and bfloat16 adds
    BF16_BUFFER_ATOMICS = auto()

    # The matrix unit. It is of one of the first two kinds, each with its opcodes, spelling and wait states.
    CDNA2_MFMA = auto()
    CDNA3_MFMA = auto()
    XF32_MFMA = auto()
    DEEP_MFMA = auto()  # twice the k, for 16-bit floats and bytes
    HALF_RATE_F64_MFMA = auto()
    F32_ON_XDL = auto()  # f32 MFMAs run where those of narrower types do, and leave the VALU free
    PACKED_F32_EXCLUDES_MFMA = auto()  # Gluon: it cannot run under one

    # The ABI, memory and numbers. Caches are controlled in one of the first two ways.
    GLC = auto()  # by glc and slc
    SCOPES = auto()  # by sc0, sc1 and nt
    ARCHITECTED_SCRATCH = auto()  # the hardware addresses it, with no buffer descriptor
    FNUZ = auto()  # the opcodes for fp8 and bf8 mean these formats, not OCP's
    ATOMICS_FLUSH_F32 = auto()  # denormals, in L2, whatever MODE says

    # Wait states
    FORWARDING_HAZARDS = auto()  # the rules that the CDNA3 guide adds
    LATE_XDL_RESULTS = auto()  # by one state

    # Errata
    F64_MFMA_IS_NO_WAIT_STATE = auto()  # between a VALU write and a memory instruction's read
    MISREADS_SHIFT_COUNTS = auto()  # of 64-bit shifts, from the last VGPR
    WIDENS_FLOAT8_ONLY_BY_SDWA = auto()
    LOSES_HIGH_WORDS = auto()  # of a packed f32 instruction's later sources, on their way to the low result
