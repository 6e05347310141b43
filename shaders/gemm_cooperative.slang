// The sums of gemm.slang on cooperative matrices. A chunk is eight halves.
// Subgroups form a SLICES x GRID_M x GRID_N grid, and each owns a block of ROWS x COLUMNS fragments.

#include "fragments.slang"

static const int ROWS = TILE_M / GRID_M / FRAGMENT_M;
static const int COLUMNS = TILE_N / GRID_N / FRAGMENT_N;

int sharedColumn(int column) { return column; }

// Slice, block row and block column.
uint3 subgroupPlace() {
    uint subgroup = WaveGetWaveIndex();
    return uint3(subgroup / (GRID_M * GRID_N) % SLICES, subgroup / GRID_N % GRID_M, subgroup % GRID_N);
}

struct Sums {
    SumFragment block[ROWS][COLUMNS];

    [mutating] void clear() {
        [ForceUnroll] for (int i = 0; i < ROWS; i++)
            [ForceUnroll] for (int j = 0; j < COLUMNS; j++)
                block[i][j] = SumFragment(0.0);
    }

    [mutating] void multiply(int buffer, int thread) {
        uint3 at = subgroupPlace();
        [ForceUnroll] for (int base = 0; base < CHUNKS; base += SLICES * FRAGMENT_CHUNKS) {
            uint start = buffer + base + at.x * FRAGMENT_CHUNKS;
            LeftFragment left[ROWS];
            [ForceUnroll] for (int i = 0; i < ROWS; i++)
                left[i] = LeftFragment.Load<ROW_MAJOR>(shared, start + (at.y * ROWS + i) * FRAGMENT_M * PITCH, PITCH);
            [ForceUnroll] for (int j = 0; j < COLUMNS; j++) {
                uint line = TILE_M + (at.z * COLUMNS + j) * FRAGMENT_N;
                RightFragment right = RightFragment.Load<COLUMN_MAJOR>(shared, start + line * PITCH, PITCH);
                [ForceUnroll] for (int i = 0; i < ROWS; i++)
                    block[i][j] = coopMatMulAdd<float, false>(left[i], right, block[i][j]);
            }
        }
    }

    // A fragment's layout is opaque, so the epilogue gets its sums through shared memory, one row of fragments at a time.
    void drain(Tile tile, int thread) {
        uint3 at = subgroupPlace();
        uint start = (at.x * GRID_M + at.y) * FRAGMENT_M * SUM_PITCH + at.z * COLUMNS * FRAGMENT_N / 4;
        [ForceUnroll] for (int i = 0; i < ROWS; i++) {
            [ForceUnroll] for (int j = 0; j < COLUMNS; j++)
                block[i][j].Store<ROW_MAJOR>(shared, start + j * FRAGMENT_N / 4, SUM_PITCH);
            finishLines<GRID_M * FRAGMENT_M, FRAGMENT_M, ROWS * FRAGMENT_M>(tile, i * FRAGMENT_M, thread);
        }
    }
}
