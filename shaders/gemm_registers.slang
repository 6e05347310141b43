// The sums of gemm.slang in true float32. A chunk is four floats.
// Threads form a SLICES x GRID_M x GRID_N grid. Each owns ROWS rows, GRID_M apart, and QUADS runs of four columns.

static const int ROWS = TILE_M / GRID_M;
static const int QUADS = TILE_N / GRID_N / 4;

// Columns are dealt out by their place in a quad, so that neighbouring threads read neighbouring lines.
int sharedColumn(int column) { return uint(column) % 4 * (TILE_N / 4) + uint(column) / 4; }

// Slice, first row and first quad.
uint3 threadPlace(uint thread) { return uint3(thread / (GRID_M * GRID_N), thread / GRID_N % GRID_M, thread % GRID_N); }

struct Sums {
    float4 block[ROWS][QUADS];

    [mutating] void clear() {
        [ForceUnroll] for (int i = 0; i < ROWS; i++)
            [ForceUnroll] for (int j = 0; j < QUADS; j++)
                block[i][j] = 0.0;
    }

    [mutating] void multiplyChunk(uint start, uint3 at) {
        float4 left[ROWS];
        [ForceUnroll] for (int i = 0; i < ROWS; i++)
            left[i] = asfloat(shared[start + (at.y + i * GRID_M) * PITCH]);
        [ForceUnroll] for (int j = 0; j < QUADS; j++) {
            float4 right[4];
            [ForceUnroll] for (int c = 0; c < 4; c++)
                right[c] = asfloat(shared[start + (TILE_M + c * (TILE_N / 4) + at.z + j * GRID_N) * PITCH]);
            [ForceUnroll] for (int k = 0; k < 4; k++) {
                float4 columns = float4(right[0][k], right[1][k], right[2][k], right[3][k]);
                [ForceUnroll] for (int i = 0; i < ROWS; i++)
                    block[i][j] += left[i][k] * columns;
            }
        }
    }

    [mutating] void multiply(int buffer, int thread) {
        uint3 at = threadPlace(thread);
        [ForceUnroll] for (int base = 0; base < CHUNKS; base += SLICES)
            multiplyChunk(buffer + base + at.x, at);
    }

    void drain(Tile tile, int thread) {
        uint3 at = threadPlace(thread);
        [ForceUnroll] for (int i = 0; i < ROWS; i++) {
            [ForceUnroll] for (int j = 0; j < QUADS; j++) {
                if (SLICES == 1)
                    finishQuad(tile, at.y + i * GRID_M, at.z + j * GRID_N, block[i][j]);
                else
                    shared[(at.x * GRID_M + at.y) * SUM_PITCH + at.z + j * GRID_N] = asuint(block[i][j]);
            }
            if (SLICES > 1)
                finishLines<GRID_M, GRID_M, 0>(tile, i * GRID_M, thread);
        }
    }
}
