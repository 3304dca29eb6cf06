// Vectors of kLanes values. A cast between two of one size keeps the bits.
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

constexpr int kGroupVectors = kGroup / kLanes, kPanelVectors = kPanel / kLanes;

struct TwoWords {
  Words first, second;
};

template <typename V>
PREDICTOR_INLINE V Load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <typename V>
PREDICTOR_INLINE void Store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

template <typename V, typename T>
PREDICTOR_INLINE V Splat(T value) {
  return value - V{};
}

PREDICTOR_INLINE Words SplatWord(const void* from) { return Splat<Words>(Load<uint32_t>(from)); }
