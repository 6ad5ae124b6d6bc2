#include "runtime/tuning.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <optional>
#include <sstream>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "runtime/dispatch.h"
#include "runtime/error.h"
#include "runtime/tensor.h"

#ifdef LIGHTOP_WITH_CUDA
#include "gpu/device.h"
#endif

namespace lightop::tuning {
namespace {

thread_local std::optional<std::string> tactic_on_trial;
thread_local std::string last_trial;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// As python/lightop/_tools/tune/choices.py finds it.
std::string choices_path() {
  if (const std::string path = variable("LIGHTOP_TUNING_FILE"); !path.empty()) return path;
  if (const std::string folder = variable("LIGHTOP_CACHE_DIR"); !folder.empty()) return folder + "/tuning.txt";
  const std::string caches = variable("XDG_CACHE_HOME");
  return (caches.empty() ? variable("HOME") + "/.cache" : caches) + "/lightop/tuning.txt";
}

// The lines that hold anything, with one space between words, however an editor saved the file.
std::vector<std::string> tidy_lines(const std::string& path) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  // A pipe or a device has no size, and reading one might never end.
  std::error_code has_no_size;
  if (std::filesystem::file_size(path, has_no_size) > kMostFileBytes || has_no_size) return {};
  std::stringstream contents;
  contents << std::ifstream(path).rdbuf();
  std::string text = contents.str();
  if (text.rfind(kByteOrderMark, 0) == 0) text.erase(0, kByteOrderMark.size());
  std::replace(text.begin(), text.end(), '\r', '\n');

  std::vector<std::string> lines;
  std::istringstream rest(text);
  for (std::string line; std::getline(rest, line);) {
    std::istringstream words(line);
    std::string tidy;
    for (std::string word; words >> word;) tidy.append(tidy.empty() ? "" : " ").append(word);
    if (!tidy.empty()) lines.push_back(tidy);
  }
  return lines;
}

std::unordered_map<std::string, std::string> stored_choices() {
  const std::vector<std::string> lines = tidy_lines(choices_path());
  if (lines.empty() || lines.front() != kTuningHeader) return {};
  std::unordered_map<std::string, std::string> choices;
  for (auto line = lines.begin() + 1; line != lines.end(); ++line) {
    if (const size_t gap = line->rfind(' '); gap != line->npos) choices[line->substr(0, gap)] = line->substr(gap + 1);
  }
  return choices;
}

struct Settings {
  std::unordered_map<std::string, std::string> choices = stored_choices();
  // Where `lightop tune -- COMMAND` wants that command's problems listed.
  std::string problem_list = variable("LIGHTOP_LIST_PROBLEMS");
};

// Never freed: frameworks run ops while the process exits.
const Settings& settings() {
  static const auto* loaded = new Settings;
  return *loaded;
}

std::string processor_name() {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    if (line.rfind("model name", 0) != 0) continue;
    line.erase(0, line.find(':') + 2);
    std::replace_if(line.begin(), line.end(), [](unsigned char c) { return !std::isalnum(c); }, '_');
    return line;
  }
  return "unknown";
}

// Machines that share a file keep their choices apart by this.
std::string hardware(const lightop_context& context) {
#ifdef LIGHTOP_WITH_CUDA
  if (context.device == LIGHTOP_CUDA) {
    const gpu::DeviceInfo& device = gpu::device_info(context.device_index);
    return "cuda " + std::to_string(device.multiprocessors) + "x" + std::to_string(device.max_shared_bytes);
  }
#endif
  static const auto* name = new std::string(processor_name());
  return "cpu " + *name + "/" + std::to_string(chosen_cpu_isa(context));
}

void list_problem(const std::string& key) {
  static std::mutex mutex;
  static auto* listed = new std::unordered_set<std::string>;
  const std::lock_guard lock(mutex);
  if (listed->insert(key).second) std::ofstream(settings().problem_list, std::ios::app) << key + "\n";
}

}  // namespace

bool has_a_say() { return tactic_on_trial || !settings().choices.empty() || !settings().problem_list.empty(); }

size_t choose(const char* kernel, Dtype dtype, Fields problem, const lightop_context& context,
              const std::vector<const char*>& tactics) {
  std::string key = std::string(kernel) + " " + hardware(context) + " " + dtype_name(dtype);
  for (const auto& [name, value] : problem) key.append(" ").append(name).append("=").append(std::to_string(value));
  auto index_of = [&](const std::string& name) -> size_t {
    return std::find(tactics.begin(), tactics.end(), name) - tactics.begin();
  };

  if (tactic_on_trial) {
    last_trial = key;
    for (const char* name : tactics) last_trial.append("\n").append(name);
    const size_t index = tactic_on_trial->empty() ? 0 : index_of(*tactic_on_trial);
    if (index == tactics.size()) fail(LIGHTOP_UNSUPPORTED, "the tactic ", *tactic_on_trial, " cannot run this problem");
    return index;
  }
  if (!settings().problem_list.empty()) list_problem(key);
  const auto choice = settings().choices.find(key);
  return choice == settings().choices.end() ? 0 : index_of(choice->second) % tactics.size();
}

}  // namespace lightop::tuning

const char* lightop_private_trial(const char* tactic) {
  using namespace lightop::tuning;
  tactic_on_trial = tactic ? std::optional<std::string>(tactic) : std::nullopt;
  return last_trial.c_str();
}
