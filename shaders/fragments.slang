// Cooperative-matrix types, in the shape that the device lists: halves multiplied into floats.

using namespace linalg;

typealias LeftFragment = CoopMat<half, MemoryScope.Subgroup, FRAGMENT_M, FRAGMENT_K, CoopMatMatrixUse.MatrixA>;
typealias RightFragment = CoopMat<half, MemoryScope.Subgroup, FRAGMENT_K, FRAGMENT_N, CoopMatMatrixUse.MatrixB>;
typealias SumFragment = CoopMat<float, MemoryScope.Subgroup, FRAGMENT_M, FRAGMENT_N, CoopMatMatrixUse.MatrixAccumulator>;

static const CoopMatMatrixLayout ROW_MAJOR = CoopMatMatrixLayout.RowMajor;
static const CoopMatMatrixLayout COLUMN_MAJOR = CoopMatMatrixLayout.ColumnMajor;
// Chunks of eight halves along a fragment's k.
static const int FRAGMENT_CHUNKS = FRAGMENT_K / 8;
