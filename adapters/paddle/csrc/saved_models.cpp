// Lets Paddle read an optimised model that it saved with oneDNN on.
//
// Paddle 3.3 writes the name of oneDNN's dialect in full, but reads only the names that are in this table.
#include <string>

// Declared here, because the wheel lacks its header.
namespace pir {
class __attribute__((visibility("default"))) DialectIdMap {
 public:
  static DialectIdMap* Instance();
  void insert(const std::string& name, const std::string& id_in_files);
};
}  // namespace pir

namespace lightop {
namespace {

const bool named_onednn_dialect = (pir::DialectIdMap::Instance()->insert("onednn_op", "onednn_op"), true);

}  // namespace
}  // namespace lightop
