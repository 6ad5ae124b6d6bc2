#include "report.h"

extern "C" __attribute__((visibility("default"))) const char* lightop_paddle_report() {
  return lightop::passes::report_text.c_str();
}
