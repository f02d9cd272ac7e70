#include "scan.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

namespace fastmove {
namespace {

constexpr size_t kMaxDimensions = 64;
constexpr int kMaxDepth = 10000;  // opcodes/decoding.py explains it, and how levels count
constexpr std::string_view kRebuild = "torch._utils\n_rebuild_tensor_v2";

enum class Kind : uint8_t {
  kOpaque,
  kGlobal,
  kStorage,  // never data
  kNone,
  kBool,
  kInt,
  kLiteral,  // or any other plain value
  kFloat,
  kBytes,
  kText,
  kTuple,
  kList,
  kDict,
  kOrderedDict,
  kTensor
};

// What is known of one object on the unpickler's stack.
struct Value {
  Kind kind = Kind::kOpaque;
  bool data : 1;      // may be stored in a simple container
  bool recalled : 1;  // from the memo
  uint16_t depth = 0;
  uint32_t count = 0;  // a tuple's items, or a text's bytes
  size_t first = 0;
  int64_t number = 0;  // an int, a storage's index, or for a tensor's arguments 1 + their view's
};

struct Malformed {};

Value value_of(Kind kind, bool data, int64_t number = 0, size_t first = 0, uint64_t count = 0) {
  if (count > UINT32_MAX) throw Malformed();
  return {kind, data, false, 0, static_cast<uint32_t>(count), first, number};
}

class Scanner {
 public:
  Scanner(std::string_view pickle, bool is_legacy) : pickle_(pickle), is_legacy_(is_legacy) {
    // Growing these would fault in twice the memory, which costs more than the scan.
    size_t likely = std::min<size_t>(pickle.size() / 6, 1 << 22);
    memo_.reserve(likely), items_.reserve(likely);
  }

  Scan run() {
    try {
      simple_ = pickle_.substr(0, 2) == "\x80\x02";
      while (step()) continue;
      scan_.end = position_;
      simple_ &= !(repeats_large_tuple_ && hashes_tuples_);
      scan_.simple = simple_ && marks_.empty() && !stack_.empty() && stack_.back().data;
      scan_.only_calls_rebuild = globals_.count(kRebuild) && uncalled_rebuilds_ == 0;
    } catch (const Malformed&) {
      // What was found so far still holds.
    }
    for (auto [storage, view] : scan_.simple ? rebuilt_ : described_) {
      scan_.tensor_storages.push_back(storage);
      scan_.tensor_views.push_back(view);
    }
    return std::move(scan_);
  }

 private:
  // clang-format off
  // The opcodes that a simple pickle may have. False after STOP.
  bool step() {
    switch (auto opcode = static_cast<uint8_t>(read(1))) {
      case '.': return false;
      case 0x80: read(1), simple_ &= position_ == 2; break;                // PROTO
      case '(': marks_.push_back(stack_.size()); break;                   // MARK
      case 'N': push(Kind::kNone); break;
      case 0x88: push(Kind::kBool, 1); break;
      case 0x89: push(Kind::kBool, 0); break;
      case 'K': push(Kind::kInt, static_cast<int64_t>(read(1))); break;
      case 'M': push(Kind::kInt, static_cast<int64_t>(read(2))); break;
      case 'J': push(Kind::kInt, static_cast<int32_t>(read(4))); break;
      case 0x8a: push_long(read(1)); break;                               // LONG1
      case 'G': skip(8), push(Kind::kFloat); break;                       // BINFLOAT
      case 'X': push_text(read(4)); break;                                // BINUNICODE
      case ']': push(Kind::kList); break;
      case '}': push(Kind::kDict); break;
      case ')': make_tuple(0); break;
      case 0x85: case 0x86: case 0x87: make_tuple(opcode - 0x84u); break;
      case 't': make_tuple(close_mark()); break;
      case 'a': store(1, false); break;                                   // APPEND
      case 'e': store(close_mark(), false); break;
      case 's': store(2, true); break;                                    // SETITEM
      case 'u': store(close_mark(), true); break;
      case 'q': remember(read(1)); break;                                 // BINPUT
      case 'r': remember(read(4)); break;
      case 'h': recall(read(1)); break;                                   // BINGET
      case 'j': recall(read(4)); break;
      case 'c': push_global(); break;
      case 'Q': load_persistent(); break;
      case 'R': reduce(); break;
      case 'b': build(); break;
      default: simple_ = false, step_other(opcode);
    }
    return true;
  }

  // The rest of the binary protocols, followed only as far as the stack's depth goes.
  void step_other(uint8_t opcode) {
    switch (opcode) {
      case 'U': case 0x8c: push_text(read(1)); break;                     // short strings
      case 'T': push_text(read(4)); break;
      case 'C': skip(read(1)), replace(0); break;                         // bytes
      case 'B': case 0x8b: skip(read(4)), replace(0); break;
      case 0x8d: case 0x8e: case 0x96: skip(read(8)), replace(0); break;
      case 0x8f: case 0x97: replace(0); break;                            // a set, a buffer
      case 0x90: absorb(close_mark()); break;                             // ADDITEMS
      case 0x91: replace(close_mark()); break;                            // FROZENSET
      case 0x81: replace(2); break;                                       // NEWOBJ
      case 0x92: replace(3); break;
      case 0x93: join_global(); break;
      case 0x94: remember(remembered_); break;                            // MEMOIZE
      case 0x95: skip(8); break;                                          // FRAME
      case 0x98: break;                                                   // READONLY_BUFFER
      case 'I': skip(line_length()), replace(0); break;                   // Python 2's large int
      case 'o': replace(close_mark()); break;                             // and its old classes
      case 0x82: case 0x83: case 0x84:                                    // copyreg's extensions
        skip(1u << (opcode - 0x82)), replace(0); break;
      case '0': pop(1); break;
      case '1': pop(close_mark()); break;
      default: throw Malformed();
    }
  }

  // clang-format on

  size_t skip(uint64_t size) {
    if (size > pickle_.size() - position_) throw Malformed();
    position_ += size;
    return position_ - size;
  }

  size_t line_length() const {
    size_t end = pickle_.find('\n', position_);
    if (end == pickle_.npos) throw Malformed();
    return end + 1 - position_;
  }

  uint64_t read(size_t size) {
    size_t start = skip(size);
    uint64_t number = 0;
    for (size_t i = size; i--;) number = number << 8 | static_cast<uint8_t>(pickle_[start + i]);
    return number;
  }

  // The top `count` values, none of which may lie below the last mark.
  Value* top(size_t count) {
    if (stack_.size() - (marks_.empty() ? 0 : marks_.back()) < count) throw Malformed();
    return stack_.data() + stack_.size() - count;
  }
  void pop(size_t count) { stack_.resize(static_cast<size_t>(top(count) - stack_.data())); }
  // Pops what goes into another value, and returns how deep that makes it.
  uint16_t take(size_t count) {
    const Value* values = top(count);
    int depth = 0;
    for (size_t i = 0; i < count; i++) depth = std::max(depth, values[i].depth + 1);
    if (depth > kMaxDepth) throw Malformed();
    pop(count);
    return static_cast<uint16_t>(depth);
  }
  void replace(size_t count, Value value = {}) {
    value.depth = take(count);
    stack_.push_back(value);
  }
  void absorb(size_t count) {
    uint16_t depth = take(count);
    top(1)->depth = std::max(top(1)->depth, depth);
  }
  void push(Kind kind, int64_t number = 0) { stack_.push_back(value_of(kind, true, number)); }
  void push_text(uint64_t size) {
    stack_.push_back(value_of(Kind::kText, true, 0, skip(size), size));
  }
  std::string_view text(const Value& value) const {
    return pickle_.substr(value.first, value.count);
  }
  const Value* items(const Value& tuple) const { return items_.data() + tuple.first; }

  size_t close_mark() {
    if (marks_.empty()) throw Malformed();
    size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void push_long(size_t size) {
    if (size > 8) return skip(size), push(Kind::kLiteral);
    uint64_t number = read(size);
    bool negative = size > 0 && number >> (8 * size - 1);
    push(negative ? Kind::kLiteral : Kind::kInt, static_cast<int64_t>(number));
  }

  // Such as a dtype. Of what torch allows from its own top level, the classes have capitals.
  static bool is_constant(std::string_view name) {
    constexpr std::string_view kTorch = "torch\n";
    return name.size() > kTorch.size() && name.substr(0, kTorch.size()) == kTorch &&
           name[kTorch.size()] >= 'a' && name != "torch\ndevice";
  }

  bool is_rebuild(const Value& value) const {
    return value.kind == Kind::kGlobal && text(value) == kRebuild;
  }

  void push_global() {
    size_t middle = pickle_.find('\n', position_);
    size_t end = middle == pickle_.npos ? middle : pickle_.find('\n', middle + 1);
    if (end == pickle_.npos) throw Malformed();
    std::string_view name = pickle_.substr(position_, end - position_);
    stack_.push_back(value_of(Kind::kGlobal, is_constant(name), 0, position_, name.size()));
    if (globals_.insert(name).second) scan_.globals.push_back(name);
    uncalled_rebuilds_ += name == kRebuild;
    position_ = end + 1;
  }

  // STACK_GLOBAL's two texts lie apart, so only the name is kept.
  void join_global() {
    Value name = top(2)[1];
    replace(2, name.kind == Kind::kText ? value_of(Kind::kGlobal, false, 0, name.first, name.count)
                                        : Value{});
  }

  void remember(uint64_t index) {
    // Picklers count up from 0 or 1. The standard unpickler would allocate up to any index.
    if (index > memo_.size() + 1) throw Malformed();
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_[index] = *top(1);
    remembered_++;
  }

  void recall(uint64_t index) {
    if (index >= memo_.size()) throw Malformed();
    stack_.push_back(memo_[index]);
    stack_.back().recalled = true;
    const Value& value = stack_.back();
    uncalled_rebuilds_ += is_rebuild(value);
    repeats_large_tuple_ |=
        value.kind == Kind::kTuple && (value.count > kMaxDimensions || value.depth > 1);
  }

  static bool all_data(const Value* values, size_t count) {
    return std::all_of(values, values + count, [](const Value& value) { return value.data; });
  }

  void store(size_t count, bool pairs) {
    const Value* target = top(count + 1);
    bool fits = pairs ? count % 2 == 0 &&
                            (target->kind == Kind::kDict || target->kind == Kind::kOrderedDict)
                      : target->kind == Kind::kList;
    simple_ &= fits && all_data(target + 1, count);
    for (size_t i = 1; pairs && i <= count; i += 2) {
      hashes_tuples_ |= target[i].kind == Kind::kTuple;
    }
    absorb(count);
  }

  void build() {
    simple_ &= top(2)[0].kind == Kind::kOrderedDict && top(2)[1].kind == Kind::kDict;
    absorb(1);
  }

  void make_tuple(size_t count) {
    const Value* values = top(count);
    Value tuple = value_of(Kind::kTuple, all_data(values, count), describe(values, count),
                           items_.size(), count);
    items_.insert(items_.end(), values, values + count);
    replace(count, tuple);
  }

  static bool is_size(const Value& value) { return value.kind == Kind::kInt && value.number >= 0; }

  bool read_sizes(const Value& tuple, std::vector<int64_t>& sizes) const {
    if (tuple.kind != Kind::kTuple || tuple.count > kMaxDimensions) return false;
    sizes.clear();
    for (size_t i = 0; i < tuple.count; i++) sizes.push_back(items(tuple)[i].number);
    return std::all_of(items(tuple), items(tuple) + tuple.count, is_size);
  }

  // Notes (storage, offset, size, stride, ...), and returns 1 + its view's index. Else 0.
  int64_t describe(const Value* values, size_t count) {
    if (count < 6 || values[0].kind != Kind::kStorage || !is_size(values[1]) ||
        !read_sizes(values[2], view_.size) || !read_sizes(values[3], view_.stride) ||
        view_.size.size() != view_.stride.size()) {
      return 0;
    }
    auto storage = static_cast<size_t>(values[0].number);
    view_.type = scan_.storages[storage].type;
    view_.dtype =
        count > 6 && values[6].kind == Kind::kGlobal ? text(values[6]).substr(0, 256) : "";
    view_.offset = values[1].number;
    view_.requires_grad = values[4].kind == Kind::kBool && values[4].number;
    auto [entry, fresh] = view_indices_.try_emplace(view_, scan_.views.size());
    if (fresh) scan_.views.push_back(view_);
    described_.emplace_back(storage, entry->second);
    return static_cast<int64_t>(entry->second) + 1;
  }

  // ("storage", type, key, location, count), with a sixth item in the legacy format.
  void load_persistent() {
    Value id = *top(1);
    const Value* item = id.kind == Kind::kTuple && id.count >= 5 ? items(id) : nullptr;
    auto is_name = [](const Value& v, Kind kind) { return v.kind == kind && v.count <= 256; };
    if (!item || !is_name(item[0], Kind::kText) || text(item[0]) != "storage") {
      simple_ = false;
      return replace(1);
    }
    // Passing over a storage would leave its size unchecked.
    if (!is_name(item[1], Kind::kGlobal) || !is_name(item[2], Kind::kText) ||
        !is_name(item[3], Kind::kText) || !is_size(item[4])) {
      throw Malformed();
    }
    ScannedStorage storage{text(item[1]), text(item[2]), text(item[3]), item[4].number};
    auto [entry, fresh] = storage_indices_.try_emplace(storage.key, scan_.storages.size());
    if (fresh) scan_.storages.push_back(storage);
    const ScannedStorage& known = scan_.storages[entry->second];
    simple_ &= is_legacy_ ? id.count == 6 && item[5].kind == Kind::kNone : id.count == 5;
    simple_ &= known.type == storage.type && known.count == storage.count;
    replace(1, value_of(Kind::kStorage, false, static_cast<int64_t>(entry->second)));
  }

  void reduce() {
    Value function = top(2)[0], arguments = top(2)[1];
    Kind kind = function.kind == Kind::kGlobal && arguments.kind == Kind::kTuple
                    ? result_of(text(function), arguments)
                    : Kind::kOpaque;
    simple_ &= kind != Kind::kOpaque;
    uncalled_rebuilds_ -= is_rebuild(function);
    replace(2, value_of(kind, kind != Kind::kOpaque));
  }

  Kind result_of(std::string_view function, const Value& arguments) {
    const Value* item = items(arguments);
    size_t count = arguments.count;
    auto are_flag_and_hooks = [](const Value* pair) {
      return pair[0].kind == Kind::kBool &&
             (pair[1].kind == Kind::kNone || pair[1].kind == Kind::kOrderedDict);
    };
    if (function == "collections\nOrderedDict" && count == 0) return Kind::kOrderedDict;
    if (function == "torch._utils\n_rebuild_parameter" && count == 3 &&
        item[0].kind == Kind::kTensor && are_flag_and_hooks(item + 1)) {
      return Kind::kTensor;
    }
    bool v2 = function == kRebuild && count == 6;
    // With requires_grad, torch's own v3 fails.
    bool v3 = function == "torch._utils\n_rebuild_tensor_v3" && count == 7 &&
              item[6].kind == Kind::kGlobal && !item[4].number;
    if (!(v2 || v3)) return plain_result_of(function, arguments);
    if (!arguments.number || !are_flag_and_hooks(item + 4)) return Kind::kOpaque;
    rebuilt_.emplace_back(item[0].number, arguments.number - 1);
    return Kind::kTensor;
  }

  // These calls copy their first argument. If that is new each time, the pickle bounds their cost.
  Kind plain_result_of(std::string_view function, const Value& arguments) {
    const Value* item = items(arguments);
    auto takes = [&](std::initializer_list<Kind> kinds) {
      return std::equal(kinds.begin(), kinds.end(), item, item + arguments.count,
                        [](Kind kind, const Value& value) { return value.kind == kind; });
    };
    if (!arguments.count || !arguments.data || arguments.recalled) return Kind::kOpaque;
    bool is_short_text = item[0].kind == Kind::kText && item[0].count <= 256;
    bool is_new = !item[0].recalled;
    if (function == "_codecs\nencode" && takes({Kind::kText, Kind::kText}) &&
        (is_new || is_short_text) && text(item[1]) == "latin1") {
      return Kind::kBytes;
    }
    hashes_tuples_ |= function == "__builtin__\nset";
    bool is_plain =
        (function == "__builtin__\nset" && is_new && takes({Kind::kList})) ||
        (function == "collections\nCounter" && is_new && takes({Kind::kDict})) ||
        (function == "__builtin__\nbytearray" && is_new && takes({Kind::kBytes})) ||
        (function == "__builtin__\ncomplex" && takes({Kind::kFloat, Kind::kFloat})) ||
        (function == "torch\nSize" && arguments.count == 1 && read_sizes(item[0], view_.size)) ||
        (function == "torch\ndevice" && is_short_text &&
         (arguments.count == 1 || (arguments.count == 2 && is_size(item[1]))));
    return is_plain ? Kind::kLiteral : Kind::kOpaque;
  }

  struct ViewOrder {
    bool operator()(const ScannedView& a, const ScannedView& b) const {
      return std::tie(a.offset, a.size, a.stride, a.requires_grad, a.type, a.dtype) <
             std::tie(b.offset, b.size, b.stride, b.requires_grad, b.type, b.dtype);
    }
  };

  std::string_view pickle_;
  bool is_legacy_;
  size_t position_ = 0;
  bool simple_ = false;
  // A tuple does not keep its hash, so with both of these a few bytes can ask for endless hashing.
  bool repeats_large_tuple_ = false, hashes_tuples_ = false;
  Scan scan_;
  std::vector<Value> stack_, memo_, items_;
  std::vector<size_t> marks_;
  size_t remembered_ = 0;
  int64_t uncalled_rebuilds_ = 0;
  ScannedView view_{};  // reused, to spare allocations
  std::map<ScannedView, size_t, ViewOrder> view_indices_;
  std::unordered_map<std::string_view, size_t> storage_indices_;
  std::unordered_set<std::string_view> globals_;
  std::vector<std::pair<size_t, size_t>> described_, rebuilt_;
};

}  // namespace

Scan scan_pickle(std::string_view pickle, bool is_legacy) {
  return Scanner(pickle, is_legacy).run();
}

}  // namespace fastmove
