/* A client of the frame protocol (docs/protocol.md) that needs only libc.
 *
 *   cc -O2 -o client client.c
 *   ./client /run/edged/edged.sock MODEL INPUT 1,3,640,640 OUTPUT < frames.f32 > answers.bin
 *
 * For each float32 tensor on stdin it writes the named output's bytes to stdout. Names go into the URL and
 * the JSON as they are; a real application would escape them, and use a JSON library.
 */
#define _GNU_SOURCE
#include <endian.h>
#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { RUN = 1, RESULT = 2 };

struct header {
    uint32_t kind, length;
};

union rights {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
};

static void read_exactly(int sock, void *into, size_t size) {
    if (size && recv(sock, into, size, MSG_WAITALL) != (ssize_t)size) errx(1, "edged closed the connection");
}

static int upgrade(const char *path, const char *model) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int sock = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(sock, (struct sockaddr *)&address, sizeof address)) err(1, "%s", path);
    dprintf(sock, "GET /v1/models/%s/frames HTTP/1.1\r\nHost: edged\r\n", model);
    dprintf(sock, "Connection: Upgrade\r\nUpgrade: edged-frames/1\r\n\r\n");

    char text[4096] = "";
    for (size_t end = 0; end < sizeof text - 1 && !strstr(text, "\r\n\r\n"); end++) read_exactly(sock, text + end, 1);
    if (strncmp(text, "HTTP/1.1 101 ", 13)) {
        ssize_t size = read(sock, text, sizeof text);
        errx(1, "%.*s", size > 0 ? (int)size : 0, text);
    }
    return sock;
}

/* An empty body and no descriptor (-1) repeat the last request. */
static void send_run(int sock, const char *body, int descriptor) {
    struct header header = {htole32(RUN), htole32(strlen(body))};
    struct iovec parts[] = {{&header, sizeof header}, {(void *)body, strlen(body)}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    union rights rights = {.header = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    if (descriptor >= 0) {
        memcpy(CMSG_DATA(&rights.header), &descriptor, sizeof descriptor);
        message.msg_control = &rights;
        message.msg_controllen = sizeof rights;
    }
    if (sendmsg(sock, &message, MSG_NOSIGNAL) != (ssize_t)(sizeof header + strlen(body))) err(1, "sendmsg");
}

static void *map(int descriptor, size_t *size) {
    struct stat facts;
    if (fstat(descriptor, &facts)) err(1, "fstat");
    void *memory = mmap(NULL, *size = facts.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED) err(1, "mmap");
    return memory;
}

static size_t number_after(const char *json, const char *key) {
    const char *found = strstr(json, key);
    if (!found) errx(1, "the output is no plain tensor: %s", json);
    return strtoull(found + strlen(key), NULL, 10);
}

struct output {
    char *memory;
    size_t mapped, offset, size;
};

/* Memory and description come only when they change. */
static void receive_result(int sock, struct output *output) {
    struct header header;
    union rights rights;
    struct iovec part = {&header, sizeof header};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    ssize_t got = recvmsg(sock, &message, MSG_CMSG_CLOEXEC);
    if (got <= 0) errx(1, "edged closed the connection");
    read_exactly(sock, (char *)&header + got, sizeof header - got);
    if (CMSG_FIRSTHDR(&message)) {
        int descriptor;
        memcpy(&descriptor, CMSG_DATA(&rights.header), sizeof descriptor);
        if (output->memory) munmap(output->memory, output->mapped);
        output->memory = map(descriptor, &output->mapped);
        close(descriptor);
    }
    size_t length = le32toh(header.length);
    if (!length) return;
    char *body = calloc(length + 1, 1);
    if (!body) err(1, "calloc");
    read_exactly(sock, body, length);
    if (le32toh(header.kind) != RESULT) errx(1, "%s", body);
    output->offset = number_after(body, "\"offset\":");
    output->size = number_after(body, "\"size\":");
    free(body);
}

int main(int argc, char **argv) {
    if (argc != 6) errx(2, "usage: %s SOCKET MODEL INPUT SIZE,SIZE,... OUTPUT", argv[0]);
    size_t size = sizeof(float);
    for (char *rest = argv[4]; *rest; rest += *rest == ',') {
        size *= strtoull(rest, &rest, 10);
        if (!size) errx(2, "expected sizes such as 1,3,640,640");
    }

    int descriptor = memfd_create("inputs", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (ftruncate(descriptor, size) || fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK)) err(1, "memfd");
    float *input = map(descriptor, &size);
    const char *form = "{\"inputs\":[{\"name\":\"%s\",\"dtype\":\"float32\",\"shape\":[%s],\"offset\":0}],"
                       "\"outputs\":[\"%s\"]}";
    char *request;
    if (asprintf(&request, form, argv[3], argv[4], argv[5]) < 0) err(1, "asprintf");

    int sock = upgrade(argv[1], argv[2]);
    struct output output = {0};
    for (int first = 1; fread(input, size, 1, stdin); first = 0) {
        send_run(sock, first ? request : "", first ? descriptor : -1);
        receive_result(sock, &output);
        fwrite(output.memory + output.offset, 1, output.size, stdout);
    }
    return 0;
}
