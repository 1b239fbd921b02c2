/* The part of Vulkan's C interface that the runtime uses, for cffi. Enums and flags are u32,
   runs of unused members are named `unused`, and "// = N" gives a structure's sType. */

typedef uint32_t u32;
typedef uint64_t u64;
typedef uint64_t Handle; /* A non-dispatchable object. */
typedef void *Object;    /* An instance, device, queue or command buffer. */
typedef int32_t Result;

typedef struct { u32 sType; void *pNext; // = 0
    char *pApplicationName; u32 applicationVersion; char *pEngineName; u32 engineVersion, apiVersion;
} VkApplicationInfo;
typedef struct { u32 sType; void *pNext; // = 1
    u32 flags; VkApplicationInfo *pApplicationInfo; u32 enabledLayerCount; char **ppEnabledLayerNames;
    u32 enabledExtensionCount; char **ppEnabledExtensionNames;
} VkInstanceCreateInfo;
typedef struct { char extensionName[256]; u32 specVersion; } VkExtensionProperties;

typedef struct {
    u32 unused0[5], maxTexelBufferElements, unused11, maxStorageBufferRange, unused1[3]; u64 unused2[2];
    u32 unused3[3], maxPerStageDescriptorStorageBuffers, unused4[34], maxComputeSharedMemorySize,
        maxComputeWorkGroupCount[3], maxComputeWorkGroupInvocations, maxComputeWorkGroupSize[3],
        unused5[13];
    size_t unused6; u64 unused7[3]; u32 unused8[22]; float timestampPeriod; u32 unused9[12];
    u64 unused10[3];
} VkPhysicalDeviceLimits;
typedef struct {
    u32 apiVersion, driverVersion, vendorID, deviceID, deviceType; char deviceName[256];
    uint8_t pipelineCacheUUID[16]; VkPhysicalDeviceLimits limits; u32 sparseProperties[5];
} VkPhysicalDeviceProperties;
typedef struct { u32 sType; void *pNext; // = 1000059001
    VkPhysicalDeviceProperties properties;
} VkPhysicalDeviceProperties2;
typedef struct { u32 sType; void *pNext; // = 1000094000
    u32 subgroupSize, supportedStages, supportedOperations, unused;
} VkPhysicalDeviceSubgroupProperties;
typedef struct { u32 sType; void *pNext; // = 1000196000
    u32 driverID; char driverName[256], driverInfo[256]; uint8_t conformanceVersion[4];
} VkPhysicalDeviceDriverProperties;
typedef struct { u32 sType; void *pNext; // = 1000197000
    u32 unused0[2], shaderSignedZeroInfNanPreserveFloat16, shaderSignedZeroInfNanPreserveFloat32,
        unused1[7], shaderRoundingModeRTEFloat16, shaderRoundingModeRTEFloat32, unused2[4];
} VkPhysicalDeviceFloatControlsProperties;
typedef struct { u32 sType; void *pNext; // = 1000225000
    u32 minSubgroupSize, maxSubgroupSize, maxComputeWorkgroupSubgroups, requiredSubgroupSizeStages;
} VkPhysicalDeviceSubgroupSizeControlProperties;
typedef struct { u32 sType; void *pNext; // = 1000280001
    u32 unused0[4], integerDotProduct4x8BitPackedSignedAccelerated,
        integerDotProduct4x8BitPackedMixedSignednessAccelerated, unused1[24];
} VkPhysicalDeviceShaderIntegerDotProductProperties;
typedef struct { u32 sType; void *pNext; // = 1000154001
    u32 shaderSMCount, shaderWarpsPerSM;
} VkPhysicalDeviceShaderSMBuiltinsPropertiesNV;
typedef struct { u32 sType; void *pNext; // = 1000185000
    u32 shaderEngineCount, shaderArraysPerEngineCount, computeUnitsPerShaderArray, unused[11];
} VkPhysicalDeviceShaderCorePropertiesAMD;
typedef struct { u32 sType; void *pNext; // = 1000506001
    u32 MSize, NSize, KSize, AType, BType, CType, ResultType, saturatingAccumulation, scope;
} VkCooperativeMatrixPropertiesKHR;
typedef struct { u32 queueFlags, queueCount, timestampValidBits, unused[3]; } VkQueueFamilyProperties;
typedef struct { u32 propertyFlags, heapIndex; } VkMemoryType;
typedef struct { u64 size; u32 flags; } VkMemoryHeap;
typedef struct {
    u32 memoryTypeCount; VkMemoryType memoryTypes[32]; u32 memoryHeapCount; VkMemoryHeap memoryHeaps[16];
} VkPhysicalDeviceMemoryProperties;

typedef struct { u32 unused0[40], shaderInt64, unused1[14]; } VkPhysicalDeviceFeatures;
typedef struct { u32 sType; void *pNext; // = 1000059000
    VkPhysicalDeviceFeatures features;
} VkPhysicalDeviceFeatures2;
typedef struct { u32 sType; void *pNext; // = 1000082000
    u32 shaderFloat16, shaderInt8;
} VkPhysicalDeviceShaderFloat16Int8Features;
typedef struct { u32 sType; void *pNext; // = 1000280000
    u32 shaderIntegerDotProduct;
} VkPhysicalDeviceShaderIntegerDotProductFeatures;
typedef struct { u32 sType; void *pNext; // = 1000211000
    u32 vulkanMemoryModel, unused[2];
} VkPhysicalDeviceVulkanMemoryModelFeatures;
typedef struct { u32 sType; void *pNext; // = 1000225002
    u32 subgroupSizeControl, computeFullSubgroups;
} VkPhysicalDeviceSubgroupSizeControlFeatures;
typedef struct { u32 sType; void *pNext; // = 1000506000
    u32 cooperativeMatrix, unused;
} VkPhysicalDeviceCooperativeMatrixFeaturesKHR;
typedef struct { u32 sType; void *pNext; // = 1000269000
    u32 pipelineExecutableInfo;
} VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR;

typedef struct { u32 sType; void *pNext; // = 2
    u32 flags, queueFamilyIndex, queueCount; float *pQueuePriorities;
} VkDeviceQueueCreateInfo;
typedef struct { u32 sType; void *pNext; // = 3
    u32 flags, queueCreateInfoCount; VkDeviceQueueCreateInfo *pQueueCreateInfos;
    u32 enabledLayerCount; char **ppEnabledLayerNames;
    u32 enabledExtensionCount; char **ppEnabledExtensionNames; VkPhysicalDeviceFeatures *pEnabledFeatures;
} VkDeviceCreateInfo;
typedef struct { u32 sType; void *pNext; // = 4
    u32 waitSemaphoreCount; Handle *pWaitSemaphores; u32 *pWaitDstStageMask;
    u32 commandBufferCount; Object *pCommandBuffers; u32 signalSemaphoreCount; Handle *pSignalSemaphores;
} VkSubmitInfo;
typedef struct { u32 sType; void *pNext; // = 5
    u64 allocationSize; u32 memoryTypeIndex;
} VkMemoryAllocateInfo;
typedef struct { u32 sType; void *pNext; // = 6
    Handle memory; u64 offset, size;
} VkMappedMemoryRange;
typedef struct { u32 sType; void *pNext; // = 8
    u32 flags;
} VkFenceCreateInfo;
typedef struct { u32 sType; void *pNext; // = 11
    u32 flags, queryType, queryCount, pipelineStatistics;
} VkQueryPoolCreateInfo;
typedef struct { u32 sType; void *pNext; // = 12
    u32 flags; u64 size; u32 usage, sharingMode, queueFamilyIndexCount; u32 *pQueueFamilyIndices;
} VkBufferCreateInfo;
typedef struct { u32 sType; void *pNext; // = 13
    u32 flags; Handle buffer; u32 format; u64 offset, range;
} VkBufferViewCreateInfo;
typedef struct { u64 size, alignment; u32 memoryTypeBits; } VkMemoryRequirements;
typedef struct { u64 srcOffset, dstOffset, size; } VkBufferCopy;

typedef struct { u32 sType; void *pNext; // = 16
    u32 flags; size_t codeSize; void *pCode;
} VkShaderModuleCreateInfo;
typedef struct { u32 sType; void *pNext; // = 17
    u32 flags; size_t initialDataSize; void *pInitialData;
} VkPipelineCacheCreateInfo;
typedef struct { u32 sType; void *pNext; // = 1000225001
    u32 requiredSubgroupSize;
} VkPipelineShaderStageRequiredSubgroupSizeCreateInfo;
typedef struct { u32 sType; void *pNext; // = 18
    u32 flags, stage; Handle module; char *pName; void *pSpecializationInfo;
} VkPipelineShaderStageCreateInfo;
typedef struct { u32 sType; void *pNext; // = 29
    u32 flags; VkPipelineShaderStageCreateInfo stage; Handle layout, basePipelineHandle;
    int32_t basePipelineIndex;
} VkComputePipelineCreateInfo;
typedef struct { u32 sType; void *pNext; // = 1000269003
    Handle pipeline; u32 executableIndex;
} VkPipelineExecutableInfoKHR;
typedef struct { u32 sType; void *pNext; // = 1000269004
    char name[256], description[256]; u32 format; u64 value;
} VkPipelineExecutableStatisticKHR;
typedef struct { u32 stageFlags, offset, size; } VkPushConstantRange;
typedef struct { u32 sType; void *pNext; // = 30
    u32 flags, setLayoutCount; Handle *pSetLayouts;
    u32 pushConstantRangeCount; VkPushConstantRange *pPushConstantRanges;
} VkPipelineLayoutCreateInfo;
typedef struct {
    u32 binding, descriptorType, descriptorCount, stageFlags; void *pImmutableSamplers;
} VkDescriptorSetLayoutBinding;
typedef struct { u32 sType; void *pNext; // = 32
    u32 flags, bindingCount; VkDescriptorSetLayoutBinding *pBindings;
} VkDescriptorSetLayoutCreateInfo;
typedef struct { u32 type, descriptorCount; } VkDescriptorPoolSize;
typedef struct { u32 sType; void *pNext; // = 33
    u32 flags, maxSets, poolSizeCount; VkDescriptorPoolSize *pPoolSizes;
} VkDescriptorPoolCreateInfo;
typedef struct { u32 sType; void *pNext; // = 34
    Handle descriptorPool; u32 descriptorSetCount; Handle *pSetLayouts;
} VkDescriptorSetAllocateInfo;
typedef struct { Handle buffer; u64 offset, range; } VkDescriptorBufferInfo;
typedef struct { u32 sType; void *pNext; // = 35
    Handle dstSet; u32 dstBinding, dstArrayElement, descriptorCount, descriptorType; void *pImageInfo;
    VkDescriptorBufferInfo *pBufferInfo; Handle *pTexelBufferView;
} VkWriteDescriptorSet;

typedef struct { u32 sType; void *pNext; // = 39
    u32 flags, queueFamilyIndex;
} VkCommandPoolCreateInfo;
typedef struct { u32 sType; void *pNext; // = 40
    Handle commandPool; u32 level, commandBufferCount;
} VkCommandBufferAllocateInfo;
typedef struct { u32 sType; void *pNext; // = 42
    u32 flags; void *pInheritanceInfo;
} VkCommandBufferBeginInfo;
typedef struct { u32 sType; void *pNext; // = 46
    u32 srcAccessMask, dstAccessMask;
} VkMemoryBarrier;

typedef Result (*GetCooperativeMatrixProperties)(Object, u32 *, VkCooperativeMatrixPropertiesKHR *);
typedef Result (*GetStatistics)(
    Object, VkPipelineExecutableInfoKHR *, u32 *, VkPipelineExecutableStatisticKHR *);

void *vkGetInstanceProcAddr(Object, char *);
void *vkGetDeviceProcAddr(Object, char *);
Result vkEnumerateInstanceExtensionProperties(char *, u32 *, VkExtensionProperties *);
Result vkCreateInstance(VkInstanceCreateInfo *, void *, Object *);
Result vkEnumeratePhysicalDevices(Object, u32 *, Object *);
Result vkEnumerateDeviceExtensionProperties(Object, char *, u32 *, VkExtensionProperties *);
void vkGetPhysicalDeviceProperties(Object, VkPhysicalDeviceProperties *);
void vkGetPhysicalDeviceProperties2(Object, VkPhysicalDeviceProperties2 *);
void vkGetPhysicalDeviceFeatures2(Object, VkPhysicalDeviceFeatures2 *);
void vkGetPhysicalDeviceQueueFamilyProperties(Object, u32 *, VkQueueFamilyProperties *);
void vkGetPhysicalDeviceMemoryProperties(Object, VkPhysicalDeviceMemoryProperties *);
Result vkCreateDevice(Object, VkDeviceCreateInfo *, void *, Object *);
void vkGetDeviceQueue(Object, u32, u32, Object *);
Result vkQueueSubmit(Object, u32, VkSubmitInfo *, Handle);
Result vkQueueWaitIdle(Object);

Result vkCreateBuffer(Object, VkBufferCreateInfo *, void *, Handle *);
Result vkCreateBufferView(Object, VkBufferViewCreateInfo *, void *, Handle *);
Result vkCreateCommandPool(Object, VkCommandPoolCreateInfo *, void *, Handle *);
Result vkCreateDescriptorPool(Object, VkDescriptorPoolCreateInfo *, void *, Handle *);
Result vkCreateDescriptorSetLayout(Object, VkDescriptorSetLayoutCreateInfo *, void *, Handle *);
Result vkCreateFence(Object, VkFenceCreateInfo *, void *, Handle *);
Result vkCreatePipelineCache(Object, VkPipelineCacheCreateInfo *, void *, Handle *);
Result vkGetPipelineCacheData(Object, Handle, size_t *, void *);
Result vkCreatePipelineLayout(Object, VkPipelineLayoutCreateInfo *, void *, Handle *);
Result vkCreateQueryPool(Object, VkQueryPoolCreateInfo *, void *, Handle *);
Result vkCreateShaderModule(Object, VkShaderModuleCreateInfo *, void *, Handle *);
Result vkCreateComputePipelines(Object, Handle, u32, VkComputePipelineCreateInfo *, void *, Handle *);
void vkDestroyBuffer(Object, Handle, void *);
void vkDestroyBufferView(Object, Handle, void *);
void vkDestroyCommandPool(Object, Handle, void *);
void vkDestroyDescriptorPool(Object, Handle, void *);
void vkDestroyDescriptorSetLayout(Object, Handle, void *);
void vkDestroyFence(Object, Handle, void *);
void vkDestroyPipeline(Object, Handle, void *);
void vkDestroyPipelineCache(Object, Handle, void *);
void vkDestroyPipelineLayout(Object, Handle, void *);
void vkDestroyQueryPool(Object, Handle, void *);
void vkDestroyShaderModule(Object, Handle, void *);

void vkGetBufferMemoryRequirements(Object, Handle, VkMemoryRequirements *);
Result vkAllocateMemory(Object, VkMemoryAllocateInfo *, void *, Handle *);
void vkFreeMemory(Object, Handle, void *);
Result vkBindBufferMemory(Object, Handle, Handle, u64);
Result vkMapMemory(Object, Handle, u64, u64, u32, void **);
Result vkFlushMappedMemoryRanges(Object, u32, VkMappedMemoryRange *);
Result vkInvalidateMappedMemoryRanges(Object, u32, VkMappedMemoryRange *);
Result vkAllocateDescriptorSets(Object, VkDescriptorSetAllocateInfo *, Handle *);
void vkUpdateDescriptorSets(Object, u32, VkWriteDescriptorSet *, u32, void *);
Result vkGetFenceStatus(Object, Handle);
Result vkWaitForFences(Object, u32, Handle *, u32, u64);
Result vkResetFences(Object, u32, Handle *);
Result vkGetQueryPoolResults(Object, Handle, u32, u32, size_t, void *, u64, u32);

Result vkAllocateCommandBuffers(Object, VkCommandBufferAllocateInfo *, Object *);
Result vkResetCommandPool(Object, Handle, u32);
Result vkBeginCommandBuffer(Object, VkCommandBufferBeginInfo *);
Result vkEndCommandBuffer(Object);
void vkCmdBindPipeline(Object, u32, Handle);
void vkCmdBindDescriptorSets(Object, u32, Handle, u32, u32, Handle *, u32, u32 *);
void vkCmdPushConstants(Object, Handle, u32, u32, u32, int32_t *);
void vkCmdDispatchBase(Object, u32, u32, u32, u32, u32, u32);
void vkCmdPipelineBarrier(Object, u32, u32, u32, u32, VkMemoryBarrier *, u32, void *, u32, void *);
void vkCmdCopyBuffer(Object, Handle, Handle, u32, VkBufferCopy *);
void vkCmdResetQueryPool(Object, Handle, u32, u32);
void vkCmdWriteTimestamp(Object, u32, Handle, u32);
