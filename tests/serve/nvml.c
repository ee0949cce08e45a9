// Stands in for libnvidia-ml. Each line of $SCRIPT/gpus is a device: its UUID, the status that a question about its
// memory gets, and its total and free MiB. MIG instances follow their GPU.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_FOUND = 6, ARGUMENT_VERSION_MISMATCH = 25, SLOTS = 7 };

typedef struct { char uuid[64]; int status; unsigned long long total, free; } Device;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;

static Device devices[32];
static int rows;

static int is_instance(Device *device) { return device < devices + rows && !strncmp(device->uuid, "MIG-", 4); }

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
  char path[4096];
  snprintf(path, sizeof path, "%s/gpus", getenv("SCRIPT"));
  FILE *file = fopen(path, "r");
  *count = rows = 0;
  for (Device *it = devices; fscanf(file, "%63s %d %llu %llu", it->uuid, &it->status, &it->total, &it->free) == 4; it++)
    rows++, *count += !is_instance(it);
  fclose(file);
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **found) {
  for (*found = devices; *found < devices + rows; ++*found)
    if (!is_instance(*found) && !index--) return SUCCESS;
  return INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(Device *device, char *uuid, unsigned length) {
  snprintf(uuid, length, "%s", device->uuid);
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(Device *device, Memory *memory) {
  if (memory->version != (sizeof *memory | 2 << 24)) return ARGUMENT_VERSION_MISMATCH;
  memory->total = device->total << 20, memory->free = device->free << 20;
  return device->status;
}

int nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending) {
  *current = *pending = is_instance(device + 1);
  return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) {
  *count = SLOTS;
  return SUCCESS;
}

// The first slot is empty, as in a container that was given a later instance.
int nvmlDeviceGetMigDeviceHandleByIndex(Device *device, unsigned slot, Device **found) {
  for (unsigned at = 1; at <= slot; at++)
    if (!is_instance(device + at)) return NOT_FOUND;
  *found = device + slot;
  return slot ? SUCCESS : NOT_FOUND;
}
