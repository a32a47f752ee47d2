// Varied kernels for clang to compile. There is no OpenCL library, so they use the compiler's builtins.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define VECTOR(type, n) typedef type type##n __attribute__((ext_vector_type(n)))
typedef unsigned int uint;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned long ulong;
VECTOR(float, 2); VECTOR(float, 4); VECTOR(float, 16); VECTOR(half, 2); VECTOR(half, 4); VECTOR(double, 4);
VECTOR(int, 4); VECTOR(short, 2);

#define LANE __builtin_amdgcn_workitem_id_x()
#define GROUP __builtin_amdgcn_workgroup_id_x()
#define ID (GROUP * __builtin_amdgcn_workgroup_size_x() + LANE)
#define SYNC() \
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); \
    __builtin_amdgcn_s_barrier(); \
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup")
#define ATOMIC(op, order, ...) __scoped_atomic_##op(__VA_ARGS__, __ATOMIC_##order, __MEMORY_SCOPE_DEVICE)

kernel void saxpby(global const float *x, global const float *y, global float *out, float a, float b, int n) {
    int i = ID;
    if (i < n) out[i] = a * x[i] + b * y[i];
}

kernel void transpose(global const float *x, global float *out, int rows, int columns) {
    local float tile[16][17];
    int i = __builtin_amdgcn_workitem_id_y(), j = LANE;
    int top = 16 * __builtin_amdgcn_workgroup_id_y(), left = 16 * GROUP;
    if (top + i < rows && left + j < columns) tile[i][j] = x[(top + i) * columns + left + j];
    SYNC();
    if (left + i < columns && top + j < rows) out[(left + i) * rows + top + j] = tile[j][i];
}

// out = a @ b.T, a 16 x 16 tile to a wave.
kernel void product(global const half4 *a, global const half4 *b, global float *out, int n, int k) {
    int top = 16 * __builtin_amdgcn_workgroup_id_y(), left = 16 * GROUP, i = LANE % 16, g = LANE / 16;
    float4 sum = 0;
    for (int step = 0; step < k / 4; step += 4)
        sum = __builtin_amdgcn_mfma_f32_16x16x16f16(
            a[(top + i) * k / 4 + step + g], b[(left + i) * k / 4 + step + g], sum, 0, 0, 0);
    for (int s = 0; s < 4; s++) out[(top + 4 * g + s) * n + left + i] = sum[s];
}

// Both products are a @ b.T in one wave: 32 x 32 x 8 in float, and 16 x 16 x 8 in double.
kernel void wide_products(global const float *a, global const float *b, global float *out, global double *exact) {
    float16 sum = 0;
    double4 precise = 0;
    for (int k = LANE / 32; k < 8; k += 2)
        sum = __builtin_amdgcn_mfma_f32_32x32x2f32(a[LANE % 32 * 8 + k], b[LANE % 32 * 8 + k], sum, 0, 0, 0);
    for (int k = LANE / 16; k < 8; k += 4)
        precise = __builtin_amdgcn_mfma_f64_16x16x4f64(a[LANE % 16 * 8 + k], b[LANE % 16 * 8 + k], precise, 0, 0, 0);
    for (int s = 0; s < 16; s++) out[(s / 4 * 8 + LANE / 32 * 4 + s % 4) * 32 + LANE % 32] = sum[s];
    for (int s = 0; s < 4; s++) exact[(4 * s + LANE / 16) * 16 + LANE % 16] = precise[s];
}

// The partial sums are in dynamic LDS.
kernel void total(global const int *x, global int *out, local int *partial) {
    partial[LANE] = x[ID];
    for (int half_ = __builtin_amdgcn_workgroup_size_x() / 2; half_; half_ /= 2) {
        SYNC();
        if (LANE < half_) partial[LANE] += partial[LANE + half_];
    }
    if (LANE == 0) ATOMIC(fetch_add, RELAXED, out, partial[0]);
}

kernel void histogram(global const uchar *x, global uint *counts, int n) {
    local uint bins[256];
    bins[LANE] = 0;
    SYNC();
    for (int i = ID; i < n; i += __builtin_amdgcn_grid_size_x()) ATOMIC(fetch_add, RELAXED, bins + x[i], 1u);
    SYNC();
    ATOMIC(fetch_add, RELAXED, counts + LANE, bins[LANE]);
}

kernel void wave_scan(global const int *x, global int *out) {
    int sum = x[ID];
    sum += __builtin_amdgcn_update_dpp(0, sum, 0x111, 15, 15, false);
    sum += __builtin_amdgcn_update_dpp(0, sum, 0x112, 15, 15, false);
    sum += __builtin_amdgcn_update_dpp(0, sum, 0x114, 15, 15, false);
    sum += __builtin_amdgcn_update_dpp(0, sum, 0x118, 15, 15, false);
    sum += __builtin_amdgcn_update_dpp(0, sum, 0x142, 10, 15, false);
    sum += __builtin_amdgcn_update_dpp(0, sum, 0x143, 12, 15, false);
    out[4 * ID] = sum;
    out[4 * ID + 1] = __builtin_amdgcn_ds_bpermute(4 * (63 - LANE % 64), sum);
    out[4 * ID + 2] = __builtin_amdgcn_ds_swizzle(sum, 5 << 10 | 31);
    out[4 * ID + 3] = __builtin_amdgcn_readlane(sum, 63);
}

kernel void collatz(global const ulong *x, global int *steps) {
    int count = 0;
    for (ulong n = x[ID]; n != 1; count++) n = n % 2 ? 3 * n + 1 : n / 2;
    steps[ID] = count;
}

// Indexing a large private array by data puts it in scratch.
kernel void insertion_sort(global int *rows, int length) {
    int items[80];
    global int *row = rows + ID * length;
    for (int i = 0; i < length; i++) {
        int item = row[i], j = i;
        for (; j && items[j - 1] > item; j--) items[j] = items[j - 1];
        items[j] = item;
    }
    for (int i = 0; i < length; i++) row[i] = items[i];
}

// A small one stays in registers, which M0 then indexes.
kernel void tally(global const int *x, global float16 *out) {
    float16 counts = out[ID];
    for (int i = 0; i < 6; i++) counts[x[GROUP * 6 + i] & 15] += LANE;
    counts[x[ID % 12] & 15] = -1;
    out[ID] = counts;
}

#define DIVIDE(type, root) \
    kernel void divide_##type(global const type *x, global const type *y, global type *out) { \
        out[3 * ID] = x[ID] / y[ID]; \
        out[3 * ID + 1] = root(x[ID]); \
        out[3 * ID + 2] = __builtin_elementwise_fma(x[ID], y[ID], -out[3 * ID + 2]); \
    }
DIVIDE(float, __builtin_sqrtf)
DIVIDE(double, __builtin_sqrt)

#define INTEGERS(type) \
    kernel void integers_##type(global const type *x, global const type *y, global type *out) { \
        type a = x[ID], b = y[ID]; \
        global type *to = out + 7 * ID; \
        to[0] = a / b; \
        to[1] = a % b; \
        to[2] = (ulong)a * (ulong)b; \
        to[3] = a >> (b & 8 * sizeof(type) - 1); \
        to[4] = a < b ? a : b; \
        to[5] = __builtin_popcountl(a & (-1ul >> 64 - 8 * sizeof(type))); \
        to[6] = __builtin_elementwise_add_sat(a, b); \
    }
INTEGERS(char)
INTEGERS(ushort)
INTEGERS(int)
INTEGERS(ulong)
INTEGERS(long)

kernel void halves(global const half2 *x, global const half2 *y, global half2 *out, global float *wide) {
    half2 a = x[ID], b = y[ID];
    out[2 * ID] = __builtin_elementwise_max(a + b.yx, -b);
    out[2 * ID + 1] = (half2)(a.y * b.x, (half)__builtin_floorf(a.x));
    wide[ID] = (float)a.x * (float)b.y + (float)(int)a.y;
}

kernel void softplus(global const float *x, global float *out) {
    out[ID] = __builtin_logf(1 + __builtin_expf(x[ID]));
}

constant int PRIMES[8] = {2, 3, 5, 7, 11, 13, 17, 19};

__attribute__((noinline)) int weigh(int *generic_pointer, int i) { return *generic_pointer * PRIMES[i % 8]; }

// A real call, a table in the code object, and generic pointers into global memory, LDS and scratch.
kernel void call(global int *x, global int *out) {
    local int shared[64];
    int own = x[ID] + 2;
    shared[LANE] = x[ID] + 1;
    out[ID] = weigh(LANE % 3 == 0 ? (int *)(x + ID) : LANE % 3 == 1 ? (int *)(shared + LANE) : &own, ID);
}

// A variable in the code object, and a call through a pointer, which hides from the compiler how deep the stack gets.
#pragma OPENCL EXTENSION __cl_clang_function_pointers : enable
global int tickets = 5;
static int table_of_squares(int n) {
    volatile int squares[40];
    for (int i = 0; i <= n; i++) squares[i] = i * i;
    return squares[n];
}
kernel void indirect(global int *out) {
    int (*volatile function)(int) = table_of_squares;
    out[ATOMIC(fetch_add, RELAXED, &tickets, 1) - 5] = function(6);
}

// Each workgroup waits for the next one's running sum, so the last must run first.
kernel void relay(global int *sums, global int *flags, int count) {
    int before = 0;
    if (GROUP + 1 < count) {
        if (LANE == 0)
            while (!ATOMIC(load_n, ACQUIRE, flags + GROUP + 1)) __builtin_amdgcn_s_sleep(1);
        SYNC();
        before = sums[ID + __builtin_amdgcn_workgroup_size_x()];
    }
    sums[ID] += before;
    SYNC();
    if (LANE == 0) ATOMIC(store_n, RELEASE, flags + GROUP, 1);
}

// The workgroup that finishes last adds up what all of them wrote.
kernel void last_arriver(global const float *x, global float *partial, global int *arrived, global float *out, int count) {
    local int last;
    partial[ID] = 2 * x[ID];
    SYNC();
    if (LANE == 0) last = ATOMIC(fetch_add, ACQ_REL, arrived, 1) == count - 1;
    SYNC();
    if (!last) return;
    float sum = 0;
    for (int group = 0; group < count; group++) sum += partial[group * __builtin_amdgcn_workgroup_size_x() + LANE];
    out[LANE] = sum;
}

// Memory has no float maximum, so this is a compare-and-swap loop.
kernel void peaks(global const float *x, global float *out) {
    ATOMIC(fetch_max, RELAXED, out + ID % 32, x[ID]);
}

kernel void coordinates(global int *out) {
    int x = ID, y = __builtin_amdgcn_workgroup_id_y() * __builtin_amdgcn_workgroup_size_y() + __builtin_amdgcn_workitem_id_y();
    int z = __builtin_amdgcn_workgroup_id_z() * __builtin_amdgcn_workgroup_size_z() + __builtin_amdgcn_workitem_id_z();
    out[(z * __builtin_amdgcn_grid_size_y() + y) * __builtin_amdgcn_grid_size_x() + x] = 10000 * z + 100 * y + x;
}
