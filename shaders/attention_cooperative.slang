// The two products of attention.slang on cooperative matrices. A chunk is eight halves.
// Subgroups take turns at the columns of fragments, and results reach their threads through shared memory.
// After each product `sharedLines` is free.

#include "fragments.slang"

static const int SUBGROUPS = THREADS / SUBGROUP_SIZE;
static const int FRAGMENT_ROWS = TILE_QUERIES / FRAGMENT_M;
static const int PRODUCT_PITCH = (TILE_KEYS > VALUE_FEATURES ? TILE_KEYS : VALUE_FEATURES) + 8;
static const int WEIGHT_PITCH = TILE_KEYS + 8;
groupshared float sharedProducts[TILE_QUERIES * PRODUCT_PITCH];
groupshared half sharedWeights[TILE_QUERIES * WEIGHT_PITCH];

struct FragmentColumn {
    SumFragment sums[FRAGMENT_ROWS];

    [mutating] void clear() {
        [ForceUnroll] for (int i = 0; i < FRAGMENT_ROWS; i++)
            sums[i] = SumFragment(0.0);
    }

    void share(uint column) {
        [ForceUnroll] for (int i = 0; i < FRAGMENT_ROWS; i++)
            sums[i].Store<ROW_MAJOR>(sharedProducts, i * FRAGMENT_M * PRODUCT_PITCH + column, PRODUCT_PITCH);
    }
}

void multiplyKeys(out float scores[QUERIES][KEYS], int thread) {
    [ForceUnroll] for (int base = 0; base < TILE_KEYS; base += SUBGROUPS * FRAGMENT_N) {
        uint key = base + WaveGetWaveIndex() * FRAGMENT_N;
        if (key < TILE_KEYS) {
            FragmentColumn column;
            column.clear();
            [ForceUnroll] for (int chunk = 0; chunk < KEY_CHUNKS; chunk += FRAGMENT_CHUNKS) {
                let keys = RightFragment.Load<COLUMN_MAJOR>(sharedLines, key * KEY_PITCH + chunk, KEY_PITCH);
                [ForceUnroll] for (int i = 0; i < FRAGMENT_ROWS; i++) {
                    let queries = LeftFragment.Load<ROW_MAJOR>(sharedQueries, i * FRAGMENT_M * KEY_PITCH + chunk, KEY_PITCH);
                    column.sums[i] = coopMatMulAdd<float, false>(queries, keys, column.sums[i]);
                }
            }
            column.share(key);
        }
    }
    GroupMemoryBarrierWithGroupSync();
    [ForceUnroll] for (int i = 0; i < QUERIES; i++)
        [ForceUnroll] for (int j = 0; j < KEYS; j++)
            scores[i][j] = sharedProducts[queryOf(thread, i) * PRODUCT_PITCH + partOf(thread, j)];
}

void multiplyValues(float weights[QUERIES][KEYS], inout float4 sums[QUERIES][QUADS], int thread) {
    [ForceUnroll] for (int i = 0; i < QUERIES; i++)
        [ForceUnroll] for (int j = 0; j < KEYS; j++)
            sharedWeights[queryOf(thread, i) * WEIGHT_PITCH + partOf(thread, j)] = half(weights[i][j]);
    GroupMemoryBarrierWithGroupSync();
    [ForceUnroll] for (int base = 0; base < VALUE_FEATURES; base += SUBGROUPS * FRAGMENT_N) {
        uint feature = base + WaveGetWaveIndex() * FRAGMENT_N;
        if (feature < VALUE_FEATURES) {
            FragmentColumn column;
            column.clear();
            [ForceUnroll] for (int key = 0; key < TILE_KEYS; key += FRAGMENT_K) {
                let values = RightFragment.Load<ROW_MAJOR>(sharedLines, key * VALUE_PITCH + feature / 8, VALUE_PITCH);
                [ForceUnroll] for (int i = 0; i < FRAGMENT_ROWS; i++) {
                    let left = LeftFragment.Load<ROW_MAJOR>(sharedWeights, i * FRAGMENT_M * WEIGHT_PITCH + key, WEIGHT_PITCH);
                    column.sums[i] = coopMatMulAdd<float, false>(left, values, column.sums[i]);
                }
            }
            column.share(feature);
        }
    }
    GroupMemoryBarrierWithGroupSync();
    [ForceUnroll] for (int i = 0; i < QUERIES; i++)
        [ForceUnroll] for (int j = 0; j < QUADS; j++)
            [ForceUnroll] for (int lane = 0; lane < 4; lane++)
                sums[i][j][lane] += sharedProducts[queryOf(thread, i) * PRODUCT_PITCH + partOf(thread, j) * 4 + lane];
}
