// A worker whose I/O thread answers a request for statistics while its main thread runs a task.
#include <Python.h>

#include <chrono>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <thread>

namespace {

using std::chrono::microseconds;
using Labels = std::map<std::string, std::string>;

class Worker {
 public:
  // On the I/O thread.
  std::string handle_stats_request() {
#ifdef FIXED
    std::lock_guard<std::mutex> lock(mutex_);
#endif
    const std::string &status = labels_.at("status");
    wait_for_socket();
    return make_reply(status);
  }

  // On the main thread.
  void run_task() {
    std::random_device random;
    std::this_thread::sleep_for(microseconds(random() % 20000));  // Some tasks take longer than others.
    std::lock_guard<std::mutex> lock(mutex_);
    labels_ = Labels{{"status", "idle, waiting for the next task"}};
  }

 private:
  static std::string make_reply(const std::string &status) { return status; }
  static void wait_for_socket() { std::this_thread::sleep_for(microseconds(8000)); }

  std::mutex mutex_;
  Labels labels_{{"status", "busy, running the first task"}};
};

PyObject *status_during_task(PyObject *, PyObject *) {
  std::string reply;
  Py_BEGIN_ALLOW_THREADS
  Worker worker;
  std::thread io_thread([&] { reply = worker.handle_stats_request(); });
  worker.run_task();
  io_thread.join();
  Py_END_ALLOW_THREADS
  return PyBytes_FromStringAndSize(reply.data(), static_cast<Py_ssize_t>(reply.size()));
}

PyObject *undisturbed_task(PyObject *, PyObject *) {
  Worker().run_task();
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"status_during_task", status_during_task, METH_NOARGS, nullptr},
    {"undisturbed_task", undisturbed_task, METH_NOARGS, nullptr},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, MODULE_NAME, nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC MODULE_INIT() { return PyModule_Create(&definition); }
