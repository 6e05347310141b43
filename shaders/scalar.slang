// Scalar math with PyTorch's semantics. Vulkan leaves NaN handling, large arguments and the accuracy of small
// results to the driver, so whatever depends on those is written out here.

static const float PI = 3.14159265358979324;
static const float LN2 = 0.69314718055994531;
static const uint SIGN_BIT = 0x80000000;
static const uint INFINITY_BITS = 0x7F800000;

float infinity() { return asfloat(INFINITY_BITS); }
float notANumber() { return asfloat(0x7FC00000u); }
bool isNan(float x) { return (asuint(x) & ~SIGN_BIT) > INFINITY_BITS; }
bool isInfinite(float x) { return (asuint(x) & ~SIGN_BIT) == INFINITY_BITS; }
bool isFinite(float x) { return (asuint(x) & ~SIGN_BIT) < INFINITY_BITS; }
bool signBit(float x) { return asuint(x) >= SIGN_BIT; }
float withSign(float magnitude, float sign) { return asfloat(asuint(magnitude) & ~SIGN_BIT | asuint(sign) & SIGN_BIT); }
// For a factor that is a constant zero, which drivers fold even when the other is not finite.
float multiplyByZero(float a, float b) {
    return isFinite(a) && isFinite(b) ? asfloat((asuint(a) ^ asuint(b)) & SIGN_BIT) : notANumber();
}

// Rounding to narrow types. Drivers remove a conversion to half and back, so it is done on the bits.

float dropBits(float x, uint count) {
    uint bits = asuint(x);
    return asfloat((bits + (1u << count - 1) - 1 + (bits >> count & 1)) >> count << count);
}
float roundEven(float x) { return spirv_asm { result:$$float = OpExtInst glsl450 RoundEven $x }; }
float narrow_bfloat16(float x) { return isNan(x) ? notANumber() : dropBits(x, 16); }
float narrow_float16(float x) {
    static const float SUBNORMAL_STEPS = 16777216.0, LEAST_NORMAL = 6.103515625e-5, OVERFLOW = 65520.0;
    float rounded = abs(x) < LEAST_NORMAL ? roundEven(x * SUBNORMAL_STEPS) / SUBNORMAL_STEPS : dropBits(x, 13);
    return isNan(x) ? x : abs(x) >= OVERFLOW ? withSign(infinity(), x) : rounded;
}
int narrow_int16(int x) { return x << 16 >> 16; }
int narrow_int8(int x) { return x << 24 >> 24; }
int narrow_uint8(int x) { return x & 0xFF; }

// Order.

float maximum(float a, float b) { return a > b || isNan(a) ? a : b; }
float minimum(float a, float b) { return a < b || isNan(a) ? a : b; }
T maximum<T : __BuiltinIntegerType>(T a, T b) { return a > b ? a : b; }
T minimum<T : __BuiltinIntegerType>(T a, T b) { return a < b ? a : b; }
bool maximum(bool a, bool b) { return a || b; }
bool minimum(bool a, bool b) { return a && b; }

// Integer division. PyTorch raises for a zero divisor; the caller reports that, and these only avoid a trap.

T truncDivide<T : __BuiltinIntegerType>(T a, T b) {
    return b == T(-1) ? T(0) - a : a / (b == T(0) || b == T(-1) ? T(1) : b);
}
T truncRemainder<T : __BuiltinIntegerType>(T a, T b) { return a - truncDivide(a, b) * b; }
T floorDivide<T : __BuiltinIntegerType>(T a, T b) {
    return truncDivide(a, b) - (truncRemainder(a, b) != T(0) && (a < T(0)) != (b < T(0)) ? T(1) : T(0));
}
T floorRemainder<T : __BuiltinIntegerType>(T a, T b) { return a - floorDivide(a, b) * b; }

T greatestCommonDivisor<T : __BuiltinIntegerType>(T a, T b) {
    while (b != T(0)) {
        T rest = truncRemainder(a, b);
        a = b;
        b = rest;
    }
    return a < T(0) ? T(0) - a : a;
}

T power<T : __BuiltinIntegerType>(T base, T exponent) {
    if (exponent < T(0))
        return base == T(1) ? base : base != T(-1) ? T(0) : (exponent & T(1)) == T(0) ? T(1) : base;
    T result = T(1);
    for (; exponent > T(0); exponent = exponent >> 1, base = base * base)
        result = (exponent & T(1)) == T(0) ? result : result * base;
    return result;
}

// Float division.

// Vulkan allows 2.5 ulp; one correction makes exact quotients exact.
float preciseDivide(float a, float b) {
    float quotient = a / b;
    float corrected = quotient + fma(-quotient, b, a) / b;
    return isFinite(corrected) && quotient != 0.0 ? corrected : quotient;
}

// Exact, by long division on the significands.
float truncRemainder(float a, float b) {
    if (!isFinite(a) || isNan(b) || b == 0.0)
        return notANumber();
    if (abs(a) < abs(b))
        return a;
    int exponentA, exponentB;
    uint rest = uint(frexp(abs(a), exponentA) * 16777216.0), divisor = uint(frexp(abs(b), exponentB) * 16777216.0);
    rest %= divisor;
    for (int left = exponentA - exponentB; left > 0; left -= 8)
        rest = (rest << min(left, 8)) % divisor;
    return withSign(ldexp(float(rest) / 16777216.0, exponentB), a);
}
float floorRemainder(float a, float b) {
    float rest = truncRemainder(a, b);
    return rest != 0.0 && (rest < 0.0) != (b < 0.0) ? rest + b : rest;
}
float truncDivide(float a, float b) { return trunc(preciseDivide(a, b)); }
float floorDivide(float a, float b) {
    float rest = truncRemainder(a, b);
    float quotient = roundEven((a - rest) / b) - (rest != 0.0 && (rest < 0.0) != (b < 0.0) ? 1.0 : 0.0);
    return b == 0.0 ? a / b : quotient;
}

// Roots, exponentials and logarithms.

float squareRoot(float x) { return x < 0.0 ? notANumber() : sqrt(x); }
float inverseRoot(float x) { return x < 0.0 ? notANumber() : x == 0.0 ? withSign(infinity(), x) : rsqrt(x); }

float exponential(float x) {
    static const float UNDERFLOW = -104.0, OVERFLOW = 88.7228394, NEAR_OVERFLOW = 88.0, E = 2.71828182845904524;
    // Some drivers overflow early, in the last factor of two.
    float result = x > NEAR_OVERFLOW ? exp(x - 1.0) * E : exp(x);
    return isNan(x) ? x : x < UNDERFLOW ? 0.0 : x > OVERFLOW ? infinity() : result;
}

float expMinusOne(float x) {
    float series = x + x * x * (1.0 / 2 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x / 5040)))));
    return abs(x) < 0.35 ? series : exponential(x) - 1.0;
}

// log((1 + s) / (1 - s)) for |s| <= 0.2.
float logOfRatio(float s) {
    float square = s * s;
    return 2.0 * s * (1.0 + square * (1.0 / 3 + square * (1.0 / 5 + square * (1.0 / 7 + square / 9))));
}

// Vulkan bounds only the absolute error of log near 1. Powers of two are exact.
float logTwo(float x) {
    if (!(x > 0.0) || !isFinite(x))
        return x == 0.0 ? -infinity() : x < 0.0 ? notANumber() : x;
    int exponent;
    float fraction = frexp(x, exponent);
    bool low = fraction < 0.70710678;
    fraction *= low ? 2.0 : 1.0;
    return float(exponent - (low ? 1 : 0)) + logOfRatio((fraction - 1.0) / (fraction + 1.0)) * (1.0 / LN2);
}
float logarithm(float x) { return logTwo(x) * LN2; }
float logOnePlus(float x) { return abs(x) < 0.3 ? logOfRatio(x / (2.0 + x)) : logarithm(1.0 + x); }

float powerOfTwo(float x) {
    float whole = roundEven(x);
    return abs(x) < 126.0 ? ldexp(exp2(x - whole), int(whole)) : exponential(x * LN2);
}

float power(float base, float exponent) {
    if (exponent == 0.0 || base == 1.0 || (base == -1.0 && isInfinite(exponent)))
        return 1.0;
    bool whole = exponent == trunc(exponent), odd = whole && abs(exponent) < 16777216.0 && (int(exponent) & 1) != 0;
    if (base < 0.0 && isFinite(base) && !whole)
        return notANumber();
    float magnitude = powerOfTwo(exponent * logTwo(abs(base)));
    // Squaring is exact for small whole numbers, which the logarithm is not.
    if (whole && abs(exponent) <= 32.0) {
        float product = 1.0, square = abs(base);
        for (int left = int(abs(exponent)); left > 0; left >>= 1, square *= square)
            product *= (left & 1) != 0 ? square : 1.0;
        magnitude = exponent > 0.0 ? product : 1.0 / product;
    }
    return odd && signBit(base) ? -magnitude : magnitude;
}

// Hyperbolic functions and activations.

float sigmoid(float x) { return x < -88.0 ? 0.0 : 1.0 / (1.0 + exp(-(x > 88.0 ? 88.0 : x))); }

float hyperbolicTangent(float x) {
    float grown = expMinusOne(2.0 * abs(x));
    return withSign(abs(x) > 10.0 ? 1.0 : grown / (grown + 2.0), x);
}
float hyperbolicCosine(float x) {
    float root = exponential(0.5 * abs(x));
    return 0.5 * root * root + 0.5 * exponential(-abs(x));
}
float hyperbolicSine(float x) {
    float grown = expMinusOne(abs(x));
    return withSign(abs(x) > 10.0 ? hyperbolicCosine(x) : 0.5 * (grown + grown / (grown + 1.0)), x);
}
float inverseHyperbolicSine(float x) {
    float a = abs(x);
    return withSign(a > 1e4 ? logarithm(a) + LN2 : logOnePlus(a + a * a / (1.0 + sqrt(1.0 + a * a))), x);
}
float inverseHyperbolicCosine(float x) {
    float over = x - 1.0;
    return x < 1.0 ? notANumber() : x > 1e4 ? logarithm(x) + LN2 : logOnePlus(over + sqrt(over * (x + 1.0)));
}
float inverseHyperbolicTangent(float x) { return 0.5 * (logOnePlus(x) - logOnePlus(-x)); }

// erfc(|x|) = t * exp(polynomial(t) - x * x) with t = 1 / (1 + |x| / 2). The relative error is about 1e-7.
float errorFunctionTail(float x) {
    static const float FIT[10] = { 0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
                                   -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223 };
    float a = abs(x) > 11.0 ? 11.0 : abs(x), t = 1.0 / (1.0 + 0.5 * a), polynomial = 0.0;
    [ForceUnroll] for (int i = 0; i < 10; i++)
        polynomial = polynomial * t + FIT[i];
    return t * exp(polynomial - a * a);
}
float errorFunctionComplement(float x) { return x < 0.0 ? 2.0 - errorFunctionTail(x) : errorFunctionTail(x); }
float errorFunction(float x) {
    float s = x * x;
    float series = 1.0 + s * (-1.0 / 3 + s * (1.0 / 10 + s * (-1.0 / 42 + s * (1.0 / 216 - s / 1320))));
    return abs(x) < 0.5 ? 1.12837916709551257 * x * series : withSign(1.0 - errorFunctionTail(x), x);
}
float gelu(float x) { return 0.5 * x * errorFunctionComplement(-0.70710678118654752 * x); }
float geluTanh(float x) { return x * sigmoid(1.59576912160573071 * (x + 0.044715 * x * x * x)); }

// Trigonometry. Vulkan's own is accurate to 2^-11, and only within one turn.

// |x| as a whole number of quarter turns and an angle within an eighth of a turn, exactly for any finite x:
// the significand times the 96 bits of 2 / pi that matter at its exponent.
float reduceAngle(float x, out uint quarters) {
    static const uint TWO_OVER_PI[8] = { 0, 0xA2F9836E, 0x4E441529, 0xFC2757D1,
                                         0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB };
    quarters = 0;
    if (abs(x) < PI / 4)
        return abs(x);
    uint significand = asuint(x) & 0x7FFFFF | 0x800000, first = (asuint(x) >> 23 & 0xFF) - 120;
    uint window[3];
    [ForceUnroll] for (uint i = 0; i < 3; i++)
        window[i] = TWO_OVER_PI[first / 32 + i] << first % 32 | TWO_OVER_PI[first / 32 + i + 1] >> 1 >> 31 - first % 32;
    uint2 middle = wideProduct(significand, window[1]);
    uint low = middle.x + wideProduct(significand, window[2]).y;
    uint high = significand * window[0] + middle.y + (low < middle.x ? 1 : 0);
    quarters = high + (1u << 29) >> 30;
    float fraction = float(int(high << 2 | low >> 30)) + float(low << 2) / 4294967296.0;
    return isFinite(x) ? fraction * (PI / 2 / 4294967296.0) : notANumber();
}

// The low and the high word.
uint2 wideProduct(uint a, uint b) {
    uint cross = (a >> 16) * (b & 0xFFFF) + ((a & 0xFFFF) * (b & 0xFFFF) >> 16);
    uint carry = (a & 0xFFFF) * (b >> 16) + (cross & 0xFFFF) >> 16;
    return uint2(a * b, (a >> 16) * (b >> 16) + (cross >> 16) + carry);
}

float sineOfQuarters(float angle, uint quarters) {
    float s = angle * angle;
    float sine = angle + angle * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s / 362880)));
    float cosine = 1.0 + s * (-1.0 / 2 + s * (1.0 / 24 + s * (-1.0 / 720 + s * (1.0 / 40320 - s / 3628800))));
    return ((quarters & 1) == 0 ? sine : cosine) * ((quarters & 2) == 0 ? 1.0 : -1.0);
}
float sine(float x) {
    uint quarters;
    float angle = reduceAngle(x, quarters);
    return sineOfQuarters(angle, quarters + (signBit(x) ? 2 : 0));
}
float cosine(float x) {
    uint quarters;
    float angle = reduceAngle(x, quarters);
    return sineOfQuarters(angle, quarters + 1);
}
float tangent(float x) { return sine(x) / cosine(x); }

float arcTangent2(float y, float x) {
    float near = min(abs(x), abs(y)), far = max(abs(x), abs(y));
    float shrink = far > 1e30 ? 0.0625 : 1.0;  // division is only specified below 2^126
    float t = far == 0.0 ? 0.0 : isInfinite(near) ? 1.0 : near * shrink / (far * shrink);
    bool upper = t > 0.41421356;
    t = upper ? (t - 1.0) / (t + 1.0) : t;
    float series = 0.0;
    [ForceUnroll] for (int odd = 17; odd > 0; odd -= 2)
        series = 1.0 / odd - series * t * t;
    float angle = t * series + (upper ? PI / 4 : 0.0);
    angle = abs(y) > abs(x) ? PI / 2 - angle : angle;
    return isNan(x) || isNan(y) ? notANumber() : withSign(signBit(x) ? PI - angle : angle, y);
}
float arcTangent(float x) { return arcTangent2(x, 1.0); }
float arcSine(float x) { return arcTangent2(x, squareRoot((1.0 - x) * (1.0 + x))); }
float arcCosine(float x) { return arcTangent2(squareRoot((1.0 - x) * (1.0 + x)), x); }

float hypotenuse(float a, float b) {
    float far = maximum(abs(a), abs(b)), ratio = far == 0.0 ? 0.0 : minimum(abs(a), abs(b)) / far;
    return isInfinite(a) || isInfinite(b) ? infinity() : far * sqrt(1.0 + ratio * ratio);
}

float logAddExp(float a, float b) {
    return isInfinite(a) && a == b ? a : maximum(a, b) + logOnePlus(exponential(-abs(a - b)));
}

// An integer that sorts as the float does, with both zeros equal and NaN last.
int sortKey(float x) { return isNan(x) ? 0x7FFFFFFF : signBit(x) ? -int(asuint(x) & ~SIGN_BIT) : asint(x); }

// For |x| < 2^22. Two additions, where a conversion runs at a fraction of the rate on most GPUs.
float smallIntegerToFloat(int x) { return asfloat(0x4B400000 + x) - 12582912.0; }
